"""The checks on bytes: every file of a run is the one that its receipts name, and there is no other."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from cachecliff.errors import CachecliffError
from cachecliff.files import PARTIAL_SUFFIX, sha256_file
from cachecliff.receipts import ledger
from cachecliff.receipts.checks import Check
from cachecliff.receipts.ledger import Entry, parse_entry
from cachecliff.receipts.manifest import (
    MANIFEST,
    OWN_SUMS,
    RESULT_SUMS,
    SIGNATURE,
    Manifest,
    checksum_list,
    parsed_logs,
)
from cachecliff.receipts.snapshot import Snapshot
from cachecliff.wording import counted


def entry_name(files: Snapshot, index: int) -> str:
    return files.receipt(f"ledger/{ledger.file_name(index)}")


def refuse_unlisted(check: Check, found: list[str], listed: set[str]) -> None:
    for name in found:
        cut_short = name.endswith(PARTIAL_SUFFIX)
        hint = (
            "A run was cut short here, and the next one clears it"
            if cut_short
            else "If it is your own, move it"
        )
        check.require(name in listed, name, f"not listed in the receipts. {hint}")


def check_own_sums(check: Check, files: Snapshot) -> None:
    """The list is compared as a whole, so that a signature can be neither dropped nor slipped in unseen."""
    sums, manifest, signature = map(files.receipt, (OWN_SUMS, MANIFEST, SIGNATURE))
    with check.reading(sums):
        given, first = files.read(sums), checksum_list({manifest: files.sha256(manifest)})
        if not given.startswith(first):
            check.failures.append(f"{manifest}: does not match {sums}. One of the two was altered.")
        elif signature in files.sizes:
            matches = given == first + checksum_list({signature: files.sha256(signature)})
            check.require(matches, signature, f"does not match {sums}. One of the two was altered")
        else:
            check.require(given == first, sums, f"altered, or the signature {signature} is missing")


def check_results(check: Check, files: Snapshot, manifest: Manifest) -> None:
    for name, digest in manifest.subjects.items():
        with check.reading(name):
            files.require(name, digest)
    refuse_unlisted(check, files.under(files.result("")), set(manifest.subjects))
    check.summary = f"{counted(len(manifest.subjects), 'file')} match the manifest, and there is no other."


def check_result_sums(check: Check, files: Snapshot, manifest: Manifest) -> None:
    with check.reading(name := files.receipt(RESULT_SUMS)):
        given = files.read(name)
        if given != checksum_list(manifest.subjects):
            lines = set(given.splitlines(keepends=True))
            odd = [
                one for one, digest in manifest.subjects.items() if checksum_list({one: digest}) not in lines
            ]
            check.failures.append(f"{name}: differs from the manifest{f' on {odd[0]}' if odd else ''}.")
    check.summary = f"{RESULT_SUMS} says what the manifest says."


def check_steps(check: Check, files: Snapshot, manifest: Manifest) -> None:
    place = files.receipt(MANIFEST)
    written = {files.result(file.name): file.sha256 for step in manifest.steps for file in step.outputs}
    for name in sorted(written.keys() | manifest.subjects.keys()):
        agrees = written.get(name) == manifest.subjects.get(name)
        check.require(agrees, name, f"{place} lists it otherwise than a recorded step wrote it")
    graph: TopologicalSorter[str] = TopologicalSorter()
    for step in manifest.steps:
        for file in step.inputs:
            if file.origin == "result":
                same = written.get(files.result(file.name)) == file.sha256
                check.require(same, files.result(file.name), f"{step.function} read another version of it")
                if same:
                    graph.add(step.outputs[0].name, manifest.makers[file.name].outputs[0].name)
        if logs := {file.sha256 for file in step.inputs if file.origin == "trace" and not file.unread}:
            for name in (files.result(file.name) for file in step.outputs if file.name.endswith(".json")):
                with check.reading(name):
                    parsed = {digest for _, digest in parsed_logs(files.json(name))}
                    fault = "it was computed from other bytes of a log than its receipt names"
                    check.require(parsed in (logs, set()), name, fault)
    try:
        graph.prepare()
    except CycleError as error:
        check.failures.append(f"{files.result(error.args[1][0])}: it is recorded as its own ancestor.")
    check.summary = f"Each result was written by one of {counted(len(manifest.steps), 'recorded step')}."


def _read_entry(files: Snapshot, index: int) -> Entry:
    name = entry_name(files, index)
    entry = parse_entry(files.json(name), name)
    if entry.index != index:
        raise CachecliffError(f"{name}: out of order. It says that it is entry {entry.index}.")
    return entry


def check_ledger(check: Check, files: Snapshot, manifest: Manifest) -> list[Entry] | None:
    """The whole ledger if it is sound. It is walked back from the head, so that the altered entry is the one named."""
    found, covered = files.under(files.receipt("ledger/")), manifest.ledger_entries
    last = 0
    while entry_name(files, last + 1) in files.sizes:
        last += 1
    if last < covered:
        gone = entry_name(files, last + 1)
        check.failures.append(f"{gone}: missing. The manifest's ledger has {counted(covered, 'entry')}.")
        return None
    refuse_unlisted(check, found, {entry_name(files, index) for index in range(1, last + 1)})
    before = len(check.failures)
    entries: list[Entry] = []
    with check.reading(files.receipt("ledger")):
        entries = [_read_entry(files, index) for index in range(1, last + 1)]
        link, holder = manifest.predicate.ledger.head, files.receipt(MANIFEST)
        for entry in reversed(entries[: max(covered, 0)]):
            name = entry_name(files, entry.index)
            if files.sha256(name) != link:
                raise CachecliffError(f"{name}: altered. The link to it from {holder} is broken.")
            link, holder = entry.previous, name
        check.require(link is None and covered >= 0, holder, "it links to an entry before the ledger's start")
        for entry in entries[max(covered, 0) :]:
            previous = files.sha256(entry_name(files, entry.index - 1)) if entry.index > 1 else None
            name = entry_name(files, entry.index)
            check.require(entry.previous == previous, name, "its link to the entry before it is broken")
    if last > covered:
        check.notes.append(
            f"{counted(last - covered, 'later entry')}, from {entry_name(files, covered + 1)} on, are chained but "
            "in no manifest yet. The next finished run covers them."
        )
    check.summary = f"{counted(covered, 'entry')} form one chain, which ends at the manifest's head."
    return entries if len(check.failures) == before else None


def _named_objects(entries: list[Entry]) -> set[str]:
    return {digest for entry in entries for digest in entry.objects}


def check_objects(check: Check, files: Snapshot, manifest: Manifest, entries: list[Entry]) -> None:
    inputs = {file.sha256 for step in manifest.steps for file in step.inputs if file.is_stored}
    needed = {manifest.predicate.config, *inputs, *_named_objects(entries[: manifest.ledger_entries])}
    for digest in sorted(needed.difference(manifest.predicate.objects)):
        check.failures.append(f"{files.stored(digest)}: the run used it, but the manifest does not list it.")
    expected = needed.union(manifest.predicate.objects, _named_objects(entries))
    for digest in sorted(expected):
        with check.reading(files.stored(digest)):
            files.require(files.stored(digest), digest)
    others = [
        name for name in files.under(files.receipt("")) if not name.startswith(files.receipt("ledger/"))
    ]
    top = map(files.receipt, (MANIFEST, SIGNATURE, OWN_SUMS, RESULT_SUMS))
    refuse_unlisted(check, others, {*top, *map(files.stored, expected)})
    check.summary = f"{counted(len(expected), 'stored object')} are whole, and there is no other."


def _state(folder: Path, name: str, digest: str) -> str | None:
    """What is wrong with a file outside the run, if anything."""
    path = folder / name
    if not path.is_file():
        return "missing"
    if not path.resolve().is_relative_to(folder.resolve()):
        return "a link that leaves the study's folder"
    return None if sha256_file(path) == digest else "changed since the run read it"


def check_inputs(check: Check, files: Snapshot, manifest: Manifest, shipped: Path | None) -> None:
    """Hold the study's `resources/` to what the run read. `shipped` is the folder that cachecliff's own are in."""
    read = {
        (f.name, f.sha256, f.origin) for step in manifest.steps for f in step.inputs if f.origin != "result"
    }
    root = files.root
    matching, apart, traces = 0, 0, set()
    for name, digest, origin in sorted(read):
        committed = root is not None and name.startswith("resources/") and (root / "resources").is_dir()
        if origin == "trace" and not (root and committed and (root / name).exists()):
            traces.add(digest)
            continue
        folder = shipped if origin == "package" else root
        if (
            folder is None
            or origin == "outside"
            or (folder is root and not (root / name.split("/")[0]).exists())
        ):
            apart += 1
            continue
        with check.reading(name):
            if not (fault := _state(folder, name, digest)):
                matching += 1
            elif committed and origin != "package":
                check.failures.append(f"{name}: {fault}. The run read the file with SHA-256 {digest[:12]}.")
            else:
                whose = "this cachecliff's copy of " * (origin == "package")
                check.notes.append(f"{whose}{name} is {fault}. The store holds the one that the run read.")
    check.summary = f"{counted(matching, 'input file')} are as the run read them."
    if apart:
        check.notes.append(
            f"{counted(apart, 'input file')} are not here to compare. The store holds their bytes."
        )
    if traces:
        check.notes.append(
            f"{counted(len(traces), 'request log')} are known by digest only. --recompute reads them."
        )
