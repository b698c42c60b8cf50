"""`probe --all`: every seal for this machine, each in a process of its own, since a CUDA fault outlives a context."""

import fcntl
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import json_bytes, write_whole
from cachecliff.probe.kinds import EXPERIMENTS, Sealed, read_seal
from cachecliff.probe.protocol import KINDS, MAX_FILE_BYTES, Protocol, read_document
from cachecliff.probe.run import back_end
from cachecliff.records import Digest, Document, decode_input, encode

FAILED = "failed"


@dataclass(frozen=True)
class Failure(Document):
    """Written before an attempt starts and removed when it succeeds, so that a kill leaves one too."""

    KIND = "probe-failure"
    test: str
    seal: Digest
    started: str
    error: str


@dataclass(frozen=True)
class Folder:
    """`measured` has each seal's file, which `read_measurement` has yet to check. Failures are oldest first."""

    measured: Mapping[str, Path]
    failed: tuple[Failure, ...]


def file_stem(seal: Sealed) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', seal.test)[:80]}.{seal.digest[:12]}"


def json_files(folder: Path, pattern: str = "*.json") -> list[Path]:
    """Hidden files are left out: a copy made on a Mac has a `._` twin of each file."""
    return sorted(path for path in folder.glob(pattern) if path.is_file() and not path.name.startswith("."))


def read_folder(folder: Path) -> Folder:
    """Files are known by what they hold, so they may be renamed, and other JSON may lie among them."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that `cachecliff probe --all` wrote.")
    measured: dict[str, tuple[Path, object]] = {}
    for path in json_files(folder):
        found, _ = read_document(path)
        if isinstance(found, dict) and found.get("format") == "cachecliff.measurement" and found.get("seal"):
            first, held = measured.setdefault(str(found["seal"]), (path, found))
            if held != found:
                raise InputError(
                    f"{first} and {path} are two measurements under one seal. Keep the first made."
                )
    failed = [decode_input(Failure, read_document(path)[0], path) for path in json_files(folder / FAILED)]
    return Folder(
        {seal: path for seal, (path, _) in measured.items()},
        tuple(sorted(failed, key=lambda one: one.started)),
    )


# How long a stopped experiment has to give the GPU its set-aside limit back.
UNWINDING_S = 10


def run_all(source: Path, folder: Path, minutes: float | None, device: str | None) -> None:
    deadline_s = None if minutes is None else time.monotonic() + 60 * minutes
    seals = _for_this_machine(source, device)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        _hold(lock.fileno(), folder)
        before, left, failures = read_folder(folder), {}, 0
        done = [seal for seal in seals if seal.digest in before.measured or _was_measured(seal)]
        for seal in _by_value([seal for seal in seals if seal not in done], before.failed):
            left_s = None if deadline_s is None else deadline_s - time.monotonic()
            if lacking := EXPERIMENTS[seal.protocol.kind].lacks():
                left[seal] = f"it needs {lacking}."
            elif left_s is not None and left_s <= 0:
                left[seal] = "there was no time for it."
            else:
                print(f"\n== {seal.test} ({seal.protocol.kind})", flush=True)
                try:
                    _attempt(seal, folder, left_s, lock.fileno())
                except (TimeoutError, CachecliffError) as error:
                    left[seal] = str(error)
                    failures += isinstance(error, CachecliffError)
    earlier = f", {len(done)} of them before this run" if done else ""
    print(f"\n{len(seals) - len(left)} of {len(seals)} seals for this machine are measured{earlier}.")
    measured = read_folder(folder).measured
    for seal in seals:
        if seal in left:
            print(f"Left: {seal.test}: {left[seal]}")
        elif seal.digest in measured and (
            reason := read_document(measured[seal.digest])[0].get("inconclusive")
        ):
            print(f"Inconclusive: {seal.test}: {reason}.")
    print(f"Results are in {folder}." + " Run the same command again for what is left." * bool(left))
    if failures:
        raise CachecliffError(f"{failures} of the experiments failed. {folder / FAILED} keeps the reasons.")


def _was_measured(seal: Sealed) -> bool:
    """In a run's results, a test's measurement lies beside its seal."""
    beside = seal.path.with_name("measurement.json")
    found = read_document(beside)[0] if beside.is_file() else None
    return isinstance(found, dict) and found.get("seal") == seal.digest and not found.get("inconclusive")


def _find_seals(source: Path) -> list[Sealed]:
    """A run's prediction.json has a seal's format, but need not be the bytes that the ledger holds."""
    if not source.is_dir():
        return [read_seal(source)]
    paths = (path for path in json_files(source, "**/*.json") if path.name != "prediction.json")
    seals = [read_seal(path) for path in paths if _is_probe_seal(path)]
    if not seals:
        raise InputError(f"{source} holds no seal. Name a run's results, such as results/published.")
    return list({seal.digest: seal for seal in seals}.values())


def _is_probe_seal(path: Path) -> bool:
    """By its text, so that a damaged seal is an error and a damaged stranger is not. A server test has a seal too."""
    with path.open("rb") as file:
        text = file.read(MAX_FILE_BYTES)
    return bool(re.search(rb'"format":\s*"cachecliff\.seal"', text)) and b'"kind": "server"' not in text


def _identify(protocol: Protocol) -> tuple[str, int | None]:
    with back_end(protocol.device):
        if protocol.device == "cpu":
            from cachecliff.probe.cpu.campaign import cpu_name, find_core

            cpu, cache = find_core(protocol.l2_bytes)
            return cpu_name(cpu or 0), cache.size_bytes if cache else None
        from cachecliff.probe.cuda.driver import find_card

        card = find_card()
        return card.name, card.l2_bytes


def _for_this_machine(source: Path, device: str | None) -> list[Sealed]:
    seals = _find_seals(source)
    ours, here = [], {}
    for seal in (seal for seal in seals if device in (None, seal.protocol.device)):
        try:
            name, l2_bytes = _identify(seal.protocol)
        except InputError as error:
            here[seal.protocol.device] = f"The {seal.protocol.device} seals cannot run: {error}"
            continue
        here[seal.protocol.device] = f"This machine's {name} has an L2 of {l2_bytes or 0:,} bytes."
        with suppress(InputError):
            seal.protocol.require_device(name, l2_bytes)
            ours.append(seal)
    # A GPU that no seal is for must not pass unnoticed because the CPU has one.
    idle = [said for kind, said in here.items() if kind not in {seal.protocol.device for seal in ours}]
    if not ours:
        models = sorted({f"{one.protocol.model or one.protocol.device}" for one in seals})
        raise InputError(
            " ".join([f"{source} has no seal for this machine, only for: {', '.join(models)}.", *idle])
        )
    print(f"{len(ours)} of {len(seals)} seals are for this machine.", *idle, flush=True)
    return ours


def _by_value(seals: list[Sealed], failed: tuple[Failure, ...]) -> list[Sealed]:
    """One of each kind before a second of any, and the GPU first. What has failed before goes last."""
    failures, turns = Counter(one.seal for one in failed), Counter[tuple[str, str]]()
    ranks = {}
    for seal in sorted(seals, key=lambda seal: seal.test):
        device, kind = seal.protocol.device, seal.protocol.kind
        turns[device, kind] += 1
        ranks[seal] = failures[seal.digest], device == "cpu", turns[device, kind], KINDS.index(kind)
    return sorted(ranks, key=ranks.__getitem__)


def _hold(lock: int, folder: Path) -> None:
    """An experiment inherits the lock, so one that outlived a killed run finishes undisturbed."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print(f"Waiting for another probe that is writing to {folder}.", flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError:
        # Some cluster file systems have no locks. That is no reason to lose the time on the GPU.
        return


def _attempt(seal: Sealed, folder: Path, left_s: float | None, lock: int) -> None:
    stem, now = file_stem(seal), datetime.now(UTC)
    output, note = folder / f"{stem}.json", folder / FAILED / f"{stem}.{now:%Y%m%dT%H%M%S%f}.json"
    failure = Failure(seal.test, seal.digest, now.isoformat(timespec="seconds"), "it was killed")
    write_whole(note, json_bytes(encode(failure)))
    command = [
        sys.executable,
        "-m",
        "cachecliff.probe",
        f"--seal={seal.path}",
        f"--seal-sha256={seal.digest}",
    ]
    child = subprocess.Popen(
        [*command, f"--output={output}"], stderr=subprocess.PIPE, text=True, errors="replace", pass_fds=[lock]
    )
    said = None
    try:
        _, said = child.communicate(timeout=left_s)
        print(said, end="", flush=True)
    except subprocess.TimeoutExpired:
        pass
    finally:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=UNWINDING_S)
        child.kill()
    if output.exists():
        note.unlink()
        return
    last = (said or "").strip().rpartition("\n")[2].removeprefix("error: ")
    error = (
        "the time ran out while it ran."
        if said is None
        else last or f"it ended with status {child.returncode}."
    )
    write_whole(note, json_bytes(encode(replace(failure, error=error))))
    raise (TimeoutError if said is None else CachecliffError)(error)
