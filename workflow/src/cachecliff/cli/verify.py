from pathlib import Path
from typing import Annotated

import typer

Place = Annotated[Path, typer.Option("--dir", help="The study's folder, or a bundle.")]
PublishedName = Annotated[
    str | None,
    typer.Option("--name", help="The run.  [default: published, local or the only one]"),
]


def verify(
    file: Annotated[
        Path | None, typer.Argument(help="A bundle (.zip), or one file to find in the run's manifest.")
    ] = None,
    place: Place = Path(),
    name: PublishedName = None,
    key: Annotated[
        list[Path] | None,
        typer.Option(
            help="Require a signature by this OpenSSH public key, or by one in this allowed-signers file."
        ),
    ] = None,
    timestamp_root: Annotated[
        list[Path] | None, typer.Option(help="Require RFC 3161 timestamps on the seals, under this PEM root.")
    ] = None,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Also rerun the steps in a scratch folder, and compare.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")] = False,
) -> None:
    """Check a run against its receipts.

    Exits 0 if no check failed, and 1 if one did. It changes nothing and needs no network.

    \b
    Example:
      cachecliff verify --name local --recompute
    """
    import json
    import zipfile

    from cachecliff import InputError
    from cachecliff.receipts import verify as checking
    from cachecliff.records import encode
    from cachecliff.runner.home import HOME, code_digest
    from cachecliff.studies.audit import CHECKS

    if file and file.is_dir():
        raise InputError(f"{file} is a folder. Give a study's folder as --dir, and its run as --name.")
    if file and not file.exists():
        raise InputError(f"{file}: no such file. To check a whole run, give its name as --name.")
    if file and (file.suffix.lower() == ".zip" or zipfile.is_zipfile(file)):
        place, file = file, None
    if file and recompute:
        raise InputError("--recompute reruns a whole run. Leave out the file.")
    then = None
    if recompute:
        from cachecliff.studies.residency.recheck import recheck

        then = recheck

    found = checking.verify(
        place,
        name,
        checks=CHECKS,
        file=file,
        keys=key or (),
        timestamp_roots=timestamp_root or (),
        installed=checking.Installed(HOME, code_digest()),
        then=then,
    )
    if recompute and not any(check.id == "recompute" for check in found.checks):
        found.begin("recompute").unknown.append("Not rerun, because another check failed.")
    print(json.dumps(encode(found.report()), indent=1) if as_json else found.text())
    raise typer.Exit(0 if found.ok else 1)
