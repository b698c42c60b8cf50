from pathlib import Path
from typing import Annotated, Any

import typer

from cachecliff.cli._run_options import Folder
from cachecliff.errors import InputError


def run(
    snakemake_args: Annotated[list[str] | None, typer.Argument(help="After --, passed to Snakemake.")] = None,
    folder: Folder = Path(),
    name: Annotated[str | None, typer.Option(help="The run's name.  [default: local]")] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file merged over the study's config.")] = None,
    profile: Annotated[str, typer.Option(help="local, slurm, or a Snakemake profile's folder.")] = "local",
    cores: Annotated[int | None, typer.Option(min=1, help="Cores to use.  [default: all]")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if a source cannot be had.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only list what would be done.")] = False,
) -> None:
    """Run the study, from pinned sources to a receipt.

    \b
    Example:
      cachecliff run --dir my-study --cores 2
      cachecliff run --config config/l40s.yaml --profile slurm
    """
    from cachecliff.documents import read_yaml
    from cachecliff.receipts.layout import StudyRun
    from cachecliff.runner.closing import closing_summary
    from cachecliff.runner.home import HOME
    from cachecliff.runner.launch import launch
    from cachecliff.studies.config import load_config

    if not config and (stray := folder / "config" / "config.yml").exists():
        raise InputError(f"{stray} would not be read. Put its keys in config.yaml, or give it as --config.")
    if config and not config.exists() and (HOME / config).exists():
        config = HOME / config
    overrides: dict[str, Any] = read_yaml(config) if config else {}
    overrides |= ({"name": StudyRun(folder, name).name} if name else {}) | (
        {"strict": True} if strict else {}
    )
    merged = load_config(folder, overrides, str(config or folder / "config" / "config.yaml"))
    this = StudyRun(folder, merged["name"])
    folder.mkdir(parents=True, exist_ok=True)
    launch(this, overrides, profile, cores, dry_run, snakemake_args or [])
    if not dry_run and this.manifest.exists():
        print(closing_summary(this))
