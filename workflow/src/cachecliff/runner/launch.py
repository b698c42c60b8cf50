"""Start Snakemake for `cachecliff run`, and turn what it leaves behind into a message and an exit status."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from cachecliff.documents import read_yaml
from cachecliff.errors import CachecliffError, InputError, unknown_name
from cachecliff.files import json_bytes, write_whole
from cachecliff.receipts.layout import Run
from cachecliff.runner.dispatch.checks import require_tools
from cachecliff.runner.dispatch.status import wait_for_local_jobs
from cachecliff.runner.home import HOME
from cachecliff.runner.step import leave_error
from cachecliff.runner.supervision import Supervisor

# Set while `cachecliff run` drives Snakemake, and so prints the errors and the summary itself.
DRIVEN = "CACHECLIFF_DRIVEN"
# Keys that say where this machine finds things and sends jobs. They do not change a result.
_MACHINE_KEYS = ("mirrors", "download", "cluster")
# With these the user has told Snakemake to go on past a failed job.
_GO_ON = ("-k", "--keep-going", "-T", "--retries", "--restart-times")


def recorded_config(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _MACHINE_KEYS}


def stop_planning(run: Run, error: CachecliffError) -> NoReturn:
    """Snakemake wraps an exception from an input function in a traceback; an exit passes through."""
    leave_error(run, error)
    if DRIVEN not in os.environ:
        print(f"error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)


@contextmanager
def folder_lock(root: Path, wait: bool = True) -> Iterator[int]:
    """A lock that dies with its holders. Snakemake inherits it, and may outlive this process."""
    (root / ".snakemake").mkdir(exist_ok=True)
    with (root / ".snakemake" / "cachecliff.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
            print("Another run is using this folder. Waiting for it.", file=sys.stderr)
            fcntl.flock(file, fcntl.LOCK_EX)
        # Whoever left Snakemake's own lock is dead, or we would not hold ours.
        for stale in (root / ".snakemake" / "locks").glob("*"):
            stale.unlink()
        yield file.fileno()


def _profile_folder(root: Path, profile: str) -> Path:
    for folder in (root / "profiles" / profile, HOME / "profiles" / profile, Path(profile)):
        if (folder / "config.yaml").exists():
            return folder.resolve()
    raise unknown_name("profile", profile, [folder.name for folder in (HOME / "profiles").iterdir()])


def launch(
    run: Run, overrides: dict[str, Any], profile: str, cores: int | None, dry_run: bool, extra: Sequence[str]
) -> None:
    """`overrides` is what the command line adds to the config. Snakemake's own arguments bring its own output."""
    config_file = run.work / ("dry-run.json" if dry_run else "config.json")
    if any(argument.startswith("--configfile") for argument in extra):
        raise InputError("give the config file as `--config FILE`, before the `--`.")
    profile_folder = _profile_folder(run.root, profile)
    settings = read_yaml(profile_folder / "config.yaml")
    on_slurm = settings.get("executor") == "slurm" and not dry_run
    if on_slurm:
        require_tools()
    go_on = any(
        word.partition("=")[0] in _GO_ON for word in [*extra, *(f"--{k}" for k in settings if settings[k])]
    )
    command = [
        *(sys.executable, "-m", "snakemake", "--configfile", str(config_file.resolve())),
        *("--profile", str(profile_folder), "--snakefile", str(HOME / "Snakefile")),
        *(["--cores", str(cores)] if cores else []),
        *(["--dry-run"] if dry_run else []),
        *(["--quiet", "rules"] if dry_run and not extra else []),
        *extra,
    ]
    with nullcontext(None) if dry_run else folder_lock(run.root) as lock:
        if not dry_run:
            wait_for_local_jobs(run)
        shutil.rmtree(run.work / "errors", ignore_errors=True)
        write_whole(config_file, json_bytes(overrides))
        supervisor = Supervisor(run, on_slurm, stop_at_failure=on_slurm and not go_on)
        snakemake = subprocess.Popen(
            command,
            cwd=run.root,
            env=os.environ | {DRIVEN: "1"},
            pass_fds=[] if lock is None else [lock],
            stdout=None if dry_run or extra else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        supervisor.see_through(snakemake)
