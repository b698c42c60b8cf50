"""Read a log's files apart, as jobs of a study, and then make of them exactly the Trace of the whole log.

A shard is what one file adds to a reading: its requests with their blocks hashed, which is the costly part. What
needs the whole log, such as the unit of its times, repeated rows and conversations that cross files, is settled on
merging, by the code that reads a whole log. A shard holds no text, but its hashes have no key, so it is not for
sharing, and only the release that wrote it reads it.
"""

import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.evidence import weakest
from cachecliff.traces import converted
from cachecliff.traces.chain import IdTree
from cachecliff.traces.files.cells import label
from cachecliff.traces.files.streams import Stream, open_stream
from cachecliff.traces.files.table import listed, numbered
from cachecliff.traces.gathered import Gathered
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.ragged import batches
from cachecliff.traces.read import as_trace, read_log
from cachecliff.traces.requests import Reading, Requests
from cachecliff.traces.trace import Trace

_TREE = ("ids", "lengths", "parents", "depths")
_UNSHARED = {"options", "logged", "links", "file_number"}
_STATE = [field.name for field in fields(Reading) if field.name not in _UNSHARED]


def write_shard(file: Path, shard: Path, name: str, **options: Any) -> None:
    """`name` is the file's among `short_names` of the whole log. `options` are those of `read_trace`.

    A file that cannot be read alone gets an empty shard. Merging then reads it, or says what is wrong with it.
    """
    reading = Reading(ReadOptions.of(**options), file_number=label(name) // 4)
    gathered, header, arrays = Gathered(reading), dict[str, Any](), dict[str, Any]()
    with suppress(InputError), open_stream(file) as stream:
        for format, part in gathered.read_stream(stream, name):
            gathered.add(format, part, stream.name)
            # Requests that name an earlier one in place of their history need the files before them.
            if reading.links or format == converted.NAME:
                break
        else:
            header, arrays = _contents(gathered, reading, stream, name) if gathered.parts else ({}, {})
    try:
        stored = json.dumps(header)
    except TypeError:  # Its times are objects of a library.
        stored, arrays = "{}", {}
    with shard.open("wb") as output:
        np.savez(output, header=np.frombuffer(stored.encode(), np.uint8), **arrays)


def _contents(
    gathered: Gathered, reading: Reading, stream: Stream, name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    requests, times = Requests.joined(gathered.parts), [part.times for part in gathered.parts]
    state = {key: getattr(reading, key) for key in _STATE}
    header = {
        "name": name,
        "options": asdict(reading.options),
        "format": gathered.format,
        "sha256": stream.sha256(),
        "notes": stream.notes,
        "cut_row": stream.cut_row,
        "reading": {key: sorted(value) if isinstance(value, set) else value for key, value in state.items()},
    }
    columns = {key: value for key, value in vars(requests).items() if isinstance(value, np.ndarray)}
    if all(isinstance(column, np.ndarray) for column in times):
        columns["times"] = np.concatenate(times)
    else:
        header["times"] = [time for column in times for time in listed(column)]
    tree = dict(zip(_TREE, reading.logged.arrays(), strict=True))
    groups: dict[str, dict[str, Any]] = {"column": columns, "extra": requests.extras, "tree": tree}
    return header, {f"{group}.{key}": each for group, own in groups.items() for key, each in own.items()}


def read_shards(shards: Mapping[Path, Path], **options: Any) -> Trace:
    """What `read_trace(list(shards), **options)` gives, from the shard of each of those files."""
    log = read_log(list(shards), ReadOptions.of(**options), gathering=partial(_Merged, shards))
    trace = as_trace(log)
    return replace(trace, assumptions=tuple(dict.fromkeys(trace.assumptions)))


class _Merged(Gathered):
    def __init__(self, shards: Mapping[Path, Path], reading: Reading) -> None:
        super().__init__(reading)
        self._shards, self._taken = shards, list[tuple[str, Requests]]()

    @contextmanager
    def open(self, file: Path, short_name: str) -> Iterator[Stream]:
        reading = self._reading
        with np.load(self._shards[file], allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            fits = header and _fits(header, short_name, reading)
            self._taken = [(header["format"], _requests(archive, header, file, reading))] if fits else []
        if not fits:
            with open_stream(file) as stream:
                yield stream
            return
        _absorb(header["reading"], reading)
        digest, notes, cut_row = (header[key] for key in ("sha256", "notes", "cut_row"))
        yield Stream(str(file), b"", io.BytesIO(), io.BytesIO, int, lambda: digest, notes, cut_row)

    def read_stream(self, stream: Stream, short_name: str) -> Iterable[tuple[str, Requests]]:
        return self._taken or super().read_stream(stream, short_name)


def _fits(header: dict[str, Any], name: str, reading: Reading) -> bool:
    """Whether the file would be read here as it was read alone."""
    state = header["reading"]
    return (
        (header["name"], header["options"]) == (name, asdict(reading.options))
        and not reading.links
        and all(
            reading.media_tokens.get(image, size) == size for image, size in state["media_tokens"].items()
        )
        and reading.named_time_unit in (None, state["named_time_unit"])
        and reading.usual_time_unit in ("", state["usual_time_unit"])
    )


def _requests(archive: Any, header: dict[str, Any], file: Path, reading: Reading) -> Requests:
    groups: dict[str, dict[str, Any]] = {"column": {}, "extra": {}, "tree": {}}
    for group, _, key in (name.partition(".") for name in archive if name != "header"):
        groups[group][key] = archive[f"{group}.{key}"]
    logged, extras = IdTree(*(groups["tree"][key] for key in _TREE)), groups["extra"]
    tips, kept = extras["tip"], extras["kept"]
    for rows in batches(kept):
        tips[rows] = reading.logged.add(logged.ids_of(tips[rows], kept[rows]), kept[rows])
    extras["row"] += reading.rows
    place = numbered(f"{file}, request", range(1, len(tips) + 1))
    groups["column"].setdefault("times", header.get("times"))
    return Requests(place, **groups["column"], extras=extras)


def _absorb(state: dict[str, Any], reading: Reading) -> None:
    """Leave the reading as the file itself would have."""
    merged = {
        "evidence": weakest([reading.evidence, state["evidence"]]),
        "rows": reading.rows + state["rows"],
        "unseen": {role: use for role, use in reading.unseen.items() if role in state["unseen"]},
        "first_table": reading.first_table or state["first_table"],
        "named_time_unit": state["named_time_unit"],
        "export": state["export"],
    }
    for key in state.keys() - merged.keys():
        own = getattr(reading, key)
        if isinstance(own, Counter | dict | set):
            own.update(state[key])
        elif isinstance(own, list):
            own += [each for each in state[key] if each not in own]
        else:
            merged[key] = state[key] or own
    vars(reading).update(merged)
