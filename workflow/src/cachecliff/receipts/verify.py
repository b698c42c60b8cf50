"""Check a run, or one file of it, against its receipts. Reads only, and needs no network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import sha256_file
from cachecliff.receipts import integrity
from cachecliff.receipts.bundle import check_bundle
from cachecliff.receipts.checks import Check, Verification, printable
from cachecliff.receipts.history import Checks, History, check_order
from cachecliff.receipts.manifest import MANIFEST, Manifest, load
from cachecliff.receipts.signature import check_signature, read_trusted_keys
from cachecliff.receipts.snapshot import Snapshot, opened
from cachecliff.receipts.timestamp import check_timestamps, read_roots

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

STUDY_CONFIG = "config/config.yaml"


@dataclass(frozen=True)
class Installed:
    """The cachecliff that does the checking: where its shipped files are, and the digest of its code."""

    home: Path
    code_sha256: str


def _check_manifest(check: Check, files: Snapshot, installed: Installed | None) -> Manifest | None:
    for name in sorted(files.links):
        check.failures.append(f"{name}: refused, because it is a link or a special file.")
    integrity.check_own_sums(check, files)
    with check.reading(files.receipt(MANIFEST)):
        manifest = load(files)
        made = manifest.predicate.environment
        revision = f" at revision {made.git_revision:.12}" if made.git_revision else ""
        dirty = " with uncommitted changes" if made.git_dirty else ""
        check.summary = f"Made {made.time} by cachecliff {made.packages['cachecliff']}{revision}{dirty}."
        if installed and installed.code_sha256 != made.code_sha256:
            check.notes.append("this cachecliff's code is not the code that made the run.")
        config = files.root / STUDY_CONFIG if files.root else None
        if config and config.is_file() and sha256_file(config) != made.study_config_sha256:
            check.notes.append(
                f"{STUDY_CONFIG} has changed since. The run's own is {files.stored(manifest.predicate.config)}."
            )
        return manifest
    return None


def _check_file(check: Check, files: Snapshot, manifest: Manifest, path: Path) -> None:
    """By digest, because a download may have another name. At a result's own path it must be that result."""
    digest, place = sha256_file(path), path.resolve().as_posix()
    for name, listed in manifest.subjects.items():
        if place.endswith(f"/{name}") and listed != digest:
            check.failures.append(f"{path}: differs from {name}. Its SHA-256 is {digest}.")
            return
    read = {f.name for s in manifest.steps for f in s.inputs if f.origin != "result" and f.sha256 == digest}
    if names := [name for name, listed in manifest.subjects.items() if listed == digest]:
        check.summary = f"{path} is {' and '.join(names)}."
    elif read:
        check.summary = f"{path} is the input {' and '.join(sorted(read))}."
    elif digest in manifest.predicate.objects:
        check.summary = f"{path} is {files.stored(digest)}."
    elif digest == files.sha256(files.receipt(MANIFEST)):
        check.summary = f"{path} is {files.receipt(MANIFEST)}."
    else:
        alike = [name for name in manifest.subjects if name.endswith(f"/{path.name}")]
        fault = f"differs from {' and '.join(alike)}" if alike else "is no file of this run"
        check.failures.append(f"{path}: {fault}. Its SHA-256 is {digest}.")


def _check_run(
    files: Snapshot,
    checks: Checks,
    file: Path | None,
    allowed_signers: str | None,
    roots: "list[Certificate]",
    installed: Installed | None,
) -> tuple[Verification, History | None]:
    found, past = Verification(files.run), None
    if not (manifest := _check_manifest(found.begin("manifest"), files, installed)):
        return found, None
    found.manifest_sha256 = files.sha256(files.receipt(MANIFEST))
    if files.root is None:
        check_bundle(found.begin("bundle"), files, manifest)
    if file:
        _check_file(found.begin("file"), files, manifest, file)
    else:
        integrity.check_results(found.begin("results"), files, manifest)
        integrity.check_result_sums(found.begin("checksums"), files, manifest)
        integrity.check_steps(found.begin("steps"), files, manifest)
        integrity.check_inputs(found.begin("inputs"), files, manifest, installed.home if installed else None)
    # One file needs only the manifest, unless the ledger's timestamps are asked for.
    if not file or roots:
        entries = integrity.check_ledger(found.begin("ledger"), files, manifest)
        integrity.check_objects(found.begin("objects"), files, manifest, entries or [])
        if entries is not None:
            found.entries, past = entries, History(files, manifest, entries)
        on_history = {"seals": check_order, **({} if file else checks)}
        on_history["timestamps"] = partial(check_timestamps, roots=roots)
        for check_id, run_check in on_history.items():
            check = found.begin(check_id)
            if past:
                run_check(check, past)
            else:
                check.unknown.append("Not checked, because the ledger is broken.")
    later_entries = len(found.entries[manifest.ledger_entries :])
    check_signature(found.begin("signature"), files, allowed_signers, later_entries)
    return found, past


def verify(
    place: Path,
    name: str | None = None,
    *,
    checks: Checks,
    file: Path | None = None,
    keys: Sequence[Path] = (),
    timestamp_roots: Sequence[Path] = (),
    installed: Installed | None = None,
    then: Callable[[Verification, History], None] | None = None,
) -> Verification:
    """Check the run `name` in a study's folder or a bundle. With `file`, check that file in place of the results.

    Giving keys requires a signature by one of them, and giving roots requires timestamps. `checks` are the
    study's own, and `then` adds more on a run that has passed all of these.
    """
    allowed_signers = read_trusted_keys(keys) if keys else None
    roots = read_roots(timestamp_roots) if timestamp_roots else []
    with ExitStack() as stack:
        try:
            files = stack.enter_context(opened(place, name))
        except InputError:
            raise
        except CachecliffError as error:
            return Verification(name, [Check("files", failures=[str(error)])])
        found, past = _check_run(files, checks, file, allowed_signers, roots, installed)
        if then and past and found.ok:
            then(found, past)
        return found


@contextmanager
def verified(place: Path, name: str | None, checks: Checks) -> Iterator[History]:
    """Open a run for a command that must not lend its word to a damaged one."""
    with opened(place, name) as files:
        found, past = _check_run(files, checks, None, None, [], None)
        failures = [failure for check in found.checks for failure in check.failures]
        if failures or not past:
            raise CachecliffError(
                f"the run {files.run!r} does not verify. {printable(failures[0])} `cachecliff verify` lists all faults."
            )
        yield past
