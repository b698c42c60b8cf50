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
from cachecliff.receipts.manifest import (
    Environment,
    LedgerHead,
    Manifest,
    Predicate,
    StepRecord,
    read_manifest,
)
from cachecliff.receipts.verify import STUDY_CONFIG
from cachecliff.records import Json, encode
from cachecliff.runner.home import HOME, code_digest
from cachecliff.runner.places import without_places
from cachecliff.runner.step import read_record

_RECEIPT_FILES = (manifest.RESULT_SUMS, manifest.MANIFEST, manifest.OWN_SUMS)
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


def placed_list(run: StudyRun) -> Path:
    """The last rule's only output. Snakemake deletes a job's outputs first, so the results cannot be those."""
    return run.work / "placed"


def stale_receipt(run: StudyRun) -> list[Path]:
    """A failed or killed run can leave entries, objects and partial files, yet nothing for Snakemake to redo."""
    if not run.staged.manifest.exists():
        return []
    made = read_manifest(run.staged)
    now = len(ledger.read(run)), store.digests(run)
    if now != (made.ledger_entries, made.predicate.objects) or _partial_files(run):
        return [run.staged.manifest]
    placed = [*(run.root / name for name in made.subjects), *(run.receipts / name for name in _RECEIPT_FILES)]
    in_place = all(map(Path.exists, placed)) and run.manifest.read_bytes() == run.staged.manifest.read_bytes()
    return [] if in_place or not placed_list(run).exists() else [placed_list(run)]


def write_receipt(*, run: StudyRun, results: list[Path], config: Json) -> None:
    steps = _checked_steps(run, results)
    with ledger.writing(run) as book:
        stored = store.put(run, json_bytes(without_places(config, run.root)))
        head = LedgerHead(len(book.entries), book.head)
        made = Manifest.of(Predicate(run.name, stored, _environment(run), head, store.digests(run), steps))
    write_whole(run.staged.manifest, json_bytes(encode(made)))


def publish(*, run: StudyRun, results: list[Path], receipt: Path) -> None:
    """Lay the finished run beside the earlier one, and make it the run with one rename."""
    finish_swap(run)
    made, data = read_manifest(run.staged), receipt.read_bytes()
    _own_results(run, [*made.subjects, *(read_manifest(run).subjects if run.manifest.exists() else ())])
    for staged in results:
        write_whole(run.incoming_results / staged.relative_to(run.staged.results), staged.read_bytes())
    if run.results.exists():
        shutil.copymode(run.results, run.incoming_results)
    signed = signature.still_valid(run, data)
    files = (manifest.checksum_list(made.subjects), data, signature.own_sums(run, data, signed), signed)
    for name, held in zip((*_RECEIPT_FILES, manifest.SIGNATURE), files, strict=True):
        if held:
            write_whole(_aside(run.receipts) / name, held)
    for partial in _partial_files(run):
        partial.unlink(missing_ok=True)
    _aside(run.receipts).rename(run.incoming_receipts)
    finish_swap(run)
    write_whole(placed_list(run), manifest.checksum_list(made.subjects))


def finish_swap(run: StudyRun) -> None:
    """Move an incoming run into place, or clear away one that was never finished. A kill may come at any line."""
    earlier = _aside(run.results)
    if run.incoming_receipts.exists():
        if run.incoming_results.exists():
            if run.results.exists():
                run.results.rename(earlier)
            run.incoming_results.rename(run.results)
        for name in (*_RECEIPT_FILES, manifest.SIGNATURE):
            if (incoming := run.incoming_receipts / name).exists():
                write_whole(run.receipts / name, incoming.read_bytes())
            else:
                (run.receipts / name).unlink(missing_ok=True)
        for partial in run.receipts.glob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink()
        run.incoming_receipts.rename(_aside(run.receipts))
    if earlier.exists():
        # An earlier config's results go. A file that someone else put there stays, for `verify` to name.
        own = _own_results(run, ())
        for path in [path for path in earlier.rglob("*") if path.is_symlink() or not path.is_dir()]:
            kept = run.results / path.relative_to(earlier)
            if kept.relative_to(run.root).as_posix() not in own and not kept.exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                path.rename(kept)
    for folder in (earlier, run.incoming_results, _aside(run.receipts)):
        if folder.exists():
            shutil.rmtree(folder)


def _aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.aside")


def _own_results(run: StudyRun, more: Iterable[str]) -> set[str]:
    """Every result that this run name is known to have put in place. Only those are ever deleted."""
    path = run.work / "placed.json"
    known = {*(read_json(path) if path.exists() else []), *more}
    write_whole(path, json_bytes(sorted(known)))
    return known
