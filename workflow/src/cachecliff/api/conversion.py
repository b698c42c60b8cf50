"""`convert`: a log as a block trace to share, or as a trace that aiperf replays."""

import os
import secrets
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachecliff import settings
from cachecliff.calibration.benchmarks.aiperf import replay_arguments
from cachecliff.calibration.replay import Pacing, Portion, excerpt_of, mooncake_lines
from cachecliff.errors import InputError, unknown_name
from cachecliff.files import CONVERTED_TRACE, EXPORTED_LOG, claim_output, sha256_file
from cachecliff.report.checking import replay_notes
from cachecliff.traces.converted import write_converted
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.read import Paths, Progress, as_paths, read_log, read_trace

TARGETS = ("cctrace", "mooncake")
UNTIMED_CLIENTS = 8
MIN_KEY_BYTES = 16
# Without a new seed aiperf sends the prompts of its last run again, which the server still has cached.
_EACH_RUN = '--random-seed "$RANDOM" --artifact-dir run1'


@dataclass(frozen=True)
class Conversion:
    path: Path
    sha256: str
    size_bytes: int
    requests: int
    block_tokens: int
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class Replayable(Conversion):
    """`command` replays it, and `check_command` judges the result. The shell's MODEL and URL name the server."""

    span_s: float | None
    command: str
    check_command: str


def _to_mooncake(
    paths: Paths, output: Path, progress: Progress | None, force: bool, keys: dict[str, Any]
) -> Replayable:
    wanted, turns = settings.build(Portion, keys), settings.build(Pacing, keys).turns
    reading = {key: value for key, value in keys.items() if key not in settings.settings_of(Portion, Pacing)}
    place = claim_output(output, EXPORTED_LOG, [*as_paths(paths), *keys.values()], force)
    log = read_trace(paths, progress=progress, lengths_only=True, **reading)
    if turns and log.conversations is None:
        raise InputError(
            "--turns needs conversations, and the log names none. Give --column conversation=NAME."
        )
    trace, sessions = excerpt_of(log, wanted), 0
    with place.writing() as partial:
        with partial.open("w", encoding="utf-8") as file:
            for line in mooncake_lines(trace, turns):
                file.write(line)
                sessions += '"delay"' not in line
        sha256, size_bytes = sha256_file(partial), partial.stat().st_size
    clients = UNTIMED_CLIENTS if trace.times_s is None else None
    replay = replay_arguments(str(output), trace.block_tokens if trace.block_count else None, clients, turns)
    replay += ["--conversation-num", str(sessions)] if clients else []
    judge = ["run1", "--log", str(output), *["--ids", "turn"] * turns]
    return Replayable(
        output,
        sha256,
        size_bytes,
        trace.requests,
        trace.block_tokens,
        replay_notes(log, trace, turns),
        span_s=None if trace.times_s is None else float(trace.times_s.max()),
        command=f'aiperf profile -m "$MODEL" --url "$URL" {shlex.join(replay)} {_EACH_RUN}',
        check_command=f'cachecliff check {shlex.join(judge)} --model "$MODEL" --gpu "$GPU"',
    )


def convert(
    paths: Paths,
    output: str | os.PathLike[str],
    *,
    to: str = "cctrace",
    key: bytes | None = None,
    progress: Progress | None = None,
    force: bool = False,
    **options: Any,
) -> Conversion:
    """Write a trace with no text. `options` are those of `read_trace`.

    A `cctrace` gives the same answers as the log. Without a `key`, a random one is used and forgotten, and traces made
    with one key can be read together. `mooncake` is for aiperf, and takes the keywords `window`, `start`, `replicas`,
    `users`, `rate_scale`, `output_tokens` and `turns`.
    """
    if (to := settings.word(to)) not in TARGETS:
        raise unknown_name("--to", to, TARGETS)
    if to == "mooncake":
        if key is not None:
            raise InputError("a mooncake trace numbers its blocks and has no hashes. Leave out --key-file.")
        return _to_mooncake(paths, Path(output), progress, force, options)
    for name in settings.given(options, Portion, Pacing):
        raise InputError(f"{settings.settings_of(Portion, Pacing)[name].flag} needs --to mooncake.")
    place = claim_output(Path(output), CONVERTED_TRACE, [*as_paths(paths), options.get("tokenizer")], force)
    if key is not None and len(key) < MIN_KEY_BYTES:
        raise InputError(f"a key needs at least {MIN_KEY_BYTES} bytes. Make one with: openssl rand -hex 32")
    log = read_log(paths, ReadOptions.of(**options), progress)
    with place.writing() as partial:
        write_converted(partial, log, key or secrets.token_bytes(32))
        written = place.path, sha256_file(partial), partial.stat().st_size
    return Conversion(*written, len(log.requests.counts), log.reading.block_tokens, log.assumptions)
