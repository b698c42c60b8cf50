"""The last step: build the manifest from the steps' records, then move the run into `results/` and `receipts/`."""

import platform
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from cachecliff import __version__
from cachecliff.errors import CachecliffError
from cachecliff.files import PARTIAL_SUFFIX, json_bytes, read_json, sha256_bytes, sha256_file, write_whole
from cachecliff.receipts import ledger, manifest, signature, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.manifest import Environment, LedgerHead, Manifest, Predicate, read_manifest
from cachecliff.receipts.steps import StepRecord
from cachecliff.receipts.verify import STUDY_CONFIG
from cachecliff.records import Json, encode
from cachecliff.runner.home import HOME, code_digest
from cachecliff.runner.step import read_record

RECEIPT_FILES = (manifest.RESULT_SUMS, manifest.MANIFEST, manifest.OWN_SUMS)
_RERUN = "Run again with `-- --forceall`."
_PACKAGES = ("lmfit", "matplotlib", "numba", "numpy", "pandas", "pyarrow", "scipy", "snakemake")


def _git(*arguments: str) -> str | None:
    if not (HOME / ".git").exists() or not shutil.which("git"):
        return None
    done = subprocess.run(["git", "-C", HOME, *arguments], capture_output=True, text=True, check=False)
    return done.stdout.strip() if done.returncode == 0 else None


def _environment(run: StudyRun) -> Environment:
    packages = {"cachecliff": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    changes = _git("status", "--porcelain", "--", ":!results", ":!receipts")
    return Environment(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        code_sha256=code_digest(),
        git_revision=_git("rev-parse", "HEAD"),
        git_dirty=None if changes is None else bool(changes),
        study_config_sha256=sha256_file(own) if (own := run.root / STUDY_CONFIG).is_file() else None,
        packages=packages,
    )


def _checked_steps(run: StudyRun, results: list[Path]) -> tuple[StepRecord, ...]:
    """Each step once, with its outputs as it wrote them and its small inputs in the store."""
    steps = {}
    for path in results:
        step, read = read_record(run, path.relative_to(run.staged.results).as_posix())
        if step.outputs[0].name in steps:
            continue
        steps[step.outputs[0].name] = step
        for output in step.outputs:
            if sha256_file(staged := run.staged.results / output.name) != output.sha256:
                raise CachecliffError(
                    f"{staged} was altered after its step wrote it. Delete it and run again."
                )
        for file, source in read:
            if file.is_stored:
                data = source.read_bytes()
                if sha256_bytes(data) != file.sha256:
                    raise CachecliffError(f"{file.name} changed after it was read. {_RERUN}")
                store.put(run, data)
    written = {file.name: file.sha256 for step in steps.values() for file in step.outputs}
    for name, step in steps.items():
        for file in step.inputs:
            if file.origin == "result" and written.get(file.name) != file.sha256:
                raise CachecliffError(f"{name} was made from a {file.name} that is not this run's. {_RERUN}")
    return tuple(steps[name] for name in sorted(steps))


def _partial_files(run: StudyRun) -> list[Path]:
    return [path for folder in (run.results, run.receipts) for path in folder.rglob(f".*{PARTIAL_SUFFIX}")]


def stale_receipt(run: StudyRun) -> list[Path]:
    """A failed or killed run can leave entries, objects and partial files, yet nothing for Snakemake to redo."""
    if run.staged.manifest.exists():
        listed = read_manifest(run.staged).predicate
        now = len(ledger.read(run)), store.digests(run)
        if now != (listed.ledger.entries, listed.objects) or _partial_files(run):
            return [run.staged.manifest]
    return []


def _note_placed(run: StudyRun, names: Iterable[str]) -> set[str]:
    """Every result that this run name is known to have put in place. Only those are ever deleted."""
    path = run.work / "placed.json"
    known = {*(read_json(path) if path.exists() else []), *names}
    write_whole(path, json_bytes(sorted(known)))
    return known


def write_receipt(*, run: StudyRun, results: list[Path], config: Json) -> None:
    steps = _checked_steps(run, results)
    with ledger.writing(run) as book:
        stored, head = store.put(run, json_bytes(config)), LedgerHead(len(book.entries), book.head)
        made = Manifest.of(Predicate(run.name, stored, _environment(run), head, store.digests(run), steps))
    # Snakemake deletes the earlier manifest before `publish` starts.
    if run.manifest.exists():
        _note_placed(run, read_manifest(run).subjects)
    data = json_bytes(encode(made))
    write_whole(run.staged.receipts / manifest.RESULT_SUMS, manifest.checksum_list(made.subjects))
    signature.write_own_sums(run.staged, data, None)
    write_whole(run.staged.manifest, data)


def publish(*, run: StudyRun, results: list[Path], receipts: list[Path]) -> None:
    """Copy the finished run into place. Until this step, a failure leaves the earlier results as they were."""
    listed = read_manifest(run.staged).subjects
    # An earlier config's results go; a file that someone else put here stays, for `verify` to name.
    earlier = _note_placed(run, listed) - listed.keys()
    for path in list(run.results.rglob("*")):
        if path.is_file() and path.relative_to(run.root).as_posix() in earlier:
            path.unlink()
    for partial in _partial_files(run):
        partial.unlink(missing_ok=True)
    for staged in [*results, *receipts]:
        write_whole(run.root / staged.relative_to(run.work), staged.read_bytes())
    signature.keep_if_current(run)
