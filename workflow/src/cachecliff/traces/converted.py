"""The stored block trace: a NumPy .npz archive with a JSON header. docs/traces.md describes it."""

import io
import json
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.evidence import weakest
from cachecliff.files import json_bytes
from cachecliff.traces.files.table import numbered
from cachecliff.traces.formats.block_size import settle_block_size
from cachecliff.traces.ragged import gather, offsets_of
from cachecliff.traces.requests import MAX_LOOKUPS, Reading, Requests
from cachecliff.traces.streams import Stream
from cachecliff.traces.times import Times
from cachecliff.traces.trace import SourceFile

MAGIC = b"PK\x03\x04"
NAME = "converted"
FORMAT, VERSION = "cachecliff.trace", 1
WAITS = ("think_s", "durations_s")
_PER_REQUEST = ("prompt_tokens", "output_tokens", "counts", "generated_counts", "conversations")


def write_converted(path: Path, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    stored = np.frombuffer(json_bytes({"format": FORMAT, "version": VERSION} | header), np.uint8)
    with path.open("wb") as file:
        np.savez_compressed(file, header=stored, **arrays)


def read_converted(stream: Stream, reading: Reading) -> Requests:
    data = stream.whole()
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            if max(member.file_size for member in archive.zip.infolist()) > 8 * MAX_LOOKUPS:
                raise ValueError
            header = json.loads(archive["header"].tobytes())
            _adopt(header, stream.name, reading)
            return _requests(archive, header["block_tokens"], stream.name, reading.options.cache_generated)
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError):
        raise InputError(
            f"{stream.name}: is a zip archive but no whole converted trace. Convert the log again, unpack "
            "the archive, or save the spreadsheet as CSV."
        ) from None


def _adopt(header: dict[str, Any], name: str, reading: Reading) -> None:
    if header["format"] != FORMAT:
        raise ValueError
    if header["version"] > VERSION:
        raise InputError(f"{name}: is a version {header['version']} trace. Upgrade cachecliff to read it.")
    if reading.key_id not in (None, header["key_id"]):
        raise InputError(
            f"{name}: was converted with another key than the file before it, so no block could match. "
            "Convert the logs together, or each with the same --key-file."
        )
    if reading.options.cache_generated and not header["generated"]:
        raise InputError(f"{name}: holds no generated blocks. Convert the log again with --cache-generated.")
    reading.key_id, reading.partial_blocks = header["key_id"], bool(header["partial_blocks"])
    reading.evidence = weakest([reading.evidence, header["evidence"]])
    reading.note(
        f"Converted from a {header['log_format']} log of SHA-256 {', '.join(header['source_sha256'])}."
    )
    for assumption in header["assumptions"]:
        say = reading.warn if assumption in header.get("warnings", ()) else reading.note
        say(f"On converting: {assumption}")


def _requests(archive: Any, block_tokens: int, name: str, with_generated: bool) -> Requests:
    columns = {key: archive[key].astype(np.int64, casting="safe") for key in _PER_REQUEST}
    counts, generated = columns["counts"], columns["generated_counts"]
    times = archive["times_ns"].astype(np.int64, casting="safe") if "times_ns" in archive else []
    blocks = np.cumsum(archive["block_steps"], dtype=np.int32)
    ids = archive["hashes"].astype(np.uint64, casting="safe")[blocks]
    waits = {key: archive[key].astype(np.float64, casting="safe") for key in WAITS if key in archive}
    # The compiled loops check no bounds, so the counts must be right before they get there.
    if (
        {column.shape for column in (columns | waits).values()} != {(counts.size,)}
        or np.shape(times) not in ((0,), counts.shape)
        or ids.shape != (counts.sum(),)
        or not ((generated >= 0) & (generated <= counts) & (counts <= len(ids))).all()
        or columns["prompt_tokens"].min() < 0
        or block_tokens < 1
    ):
        raise ValueError
    if not with_generated and generated.any():
        ids = gather(ids, offsets_of(counts)[:-1], counts - generated)
        columns |= {"counts": counts - generated, "generated_counts": np.zeros_like(counts)}
    return Requests(
        place=numbered(f"{name}, request", range(1, len(counts) + 1)),
        times=times,
        ids=ids,
        block_sizes=np.full_like(counts, block_tokens),
        scopes=np.zeros_like(counts),
        parents=np.zeros_like(counts),
        extras=waits,
        **columns,
    )


def finish_converted(
    requests: Requests, times: Sequence[Times], sources: Sequence[SourceFile], reading: Reading
) -> None:
    untimed = [source.name for source, column in zip(sources, times, strict=True) if not len(column)]
    if untimed and len(untimed) < len(sources):
        raise InputError(f"{untimed[0]}: has no times, though other files do. Read them apart.")
    reading.times_ns = None if untimed else np.concatenate(times)
    settle_block_size(requests, reading, usually_partial=reading.partial_blocks)
