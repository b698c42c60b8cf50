"""The process that reruns steps for `verify --recompute`. Its jobs come from a manifest, and are not trusted."""

import inspect
import json
import os
import sys
from pathlib import Path
from typing import Any

import matplotlib

from cachecliff.errors import CachecliffError
from cachecliff.runner.home import PACKAGE
from cachecliff.runner.step import as_arguments
from cachecliff.runner.step_ids import resolve

# What libraries look up about the machine.
_SYSTEM = ("/dev/null", "/dev/urandom", "/proc/cpuinfo", "/sys", "/usr/share/fonts", "/usr/share/zoneinfo")


class _Guard:
    """Stops a step from opening what a stored input or a parameter names outside the scratch folder."""

    def __init__(self) -> None:
        software = [str(PACKAGE), sys.base_prefix + "/lib", *sys.path, *_SYSTEM]
        self._readable = [Path(place).resolve() for place in software]
        self._writable = [Path.cwd(), Path(matplotlib.get_cachedir()).resolve(), Path(os.devnull)]
        self.logs: set[str] = set()
        self.denied: list[str] = []

    def _allows(self, path: Path, flags: int) -> bool:
        if any(map(path.is_relative_to, self._writable)):
            return True
        installed = any(map(path.is_relative_to, self._readable))
        if flags & (os.O_WRONLY | os.O_RDWR):
            return installed and "__pycache__" in path.parts
        return installed or str(path) in self.logs

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.getaddrinfo"):
            wanted = "the network"
        elif event == "open" and not isinstance(arguments[0], int):
            wanted = os.path.realpath(os.fsdecode(arguments[0]))
            if self._allows(Path(wanted), arguments[2]):
                return
        else:
            return
        self.denied.append(wanted)
        raise PermissionError(13, "outside the scratch folder", wanted)


def _rerun(job: dict[str, Any]) -> None:
    function = resolve(job["function"])
    declared = inspect.signature(function).parameters
    if "run" in declared:
        raise CachecliffError("refused, because that step only copies from the ledger.")
    takes_files = {name for name, one in declared.items() if "Path" in str(one.annotation)}
    if misplaced := (job["parameters"].keys() & takes_files) | (job["files"].keys() - takes_files):
        raise CachecliffError(f"refused, because its record mixes up files and parameters: {min(misplaced)}.")
    os.chdir(Path(job["folder"], "project"))
    function(**as_arguments(job["files"], Path), **job["parameters"])


def main() -> None:
    # matplotlib is imported by now, so a matplotlibrc among a step's inputs is never read.
    sys.addaudithook(guard := _Guard())
    for job in json.load(sys.stdin):
        guard.logs, guard.denied = set(job["logs"]), []
        outcome: dict[str, str | None] = {"failed": None}
        try:
            _rerun(job)
        except Exception as error:
            # Only our own messages are known to hold no prompt text.
            said = str(error) if isinstance(error, CachecliffError) else f"it raised {type(error).__name__}."
            outcome = {"failed": said, "needs": guard.denied[-1] if guard.denied else None}
        Path(job["folder"], "outcome.json").write_text(json.dumps(outcome))
