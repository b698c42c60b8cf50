"""Where `diagnose` keeps prompts until it needs them again, so that its memory does not follow the text of a log."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import IO, Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import CachecliffError

Tokens = NDArray[np.uint32]
_Item = TypeVar("_Item")
_HELD_BYTES, _REMEMBERED_PIECES, _PIECE_TOKENS = 1 << 23, 1 << 16, 1 << 10
_SIZE_BITS = 32


def temporary_file(owner: object) -> IO[bytes]:
    """It has no name, so nothing else can open it and nothing is left behind. It lasts as long as its owner."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class Spool:
    """Bytes in a temporary file, but for the latest few megabytes. What is put is named by a number."""

    def __init__(self) -> None:
        self._held, self._written = bytearray(), 0
        self._recent: dict[int, int] = {}

    @cached_property
    def _file(self) -> IO[bytes]:
        return temporary_file(self)

    def put(self, data: bytes) -> int:
        if len(self._held) > _HELD_BYTES:
            try:
                self._file.write(self._held)
                self._file.flush()
            except OSError as error:
                raise CachecliffError(
                    f"the prompts of a large log are kept in a temporary file, which failed ({error.strerror}). "
                    "Set TMPDIR to a folder with about as much room as the log's text takes."
                ) from None
            self._held, self._written = bytearray(), self._written + len(self._held)
        self._held += data
        return (self._written + len(self._held) - len(data)) << _SIZE_BITS | len(data)

    def get(self, name: int) -> bytes | bytearray:
        return self._read(*divmod(name, 1 << _SIZE_BITS))

    def _read(self, start: int, size: int) -> bytes | bytearray:
        if start < self._written:
            return os.pread(self._file.fileno(), size, start)
        return self._held[start - self._written : start - self._written + size]

    def put_tokens(self, tokens: Tokens) -> int:
        starts = range(0, len(tokens), _PIECE_TOKENS)
        return self._put_pieces(tokens[start : start + _PIECE_TOKENS].tobytes() for start in starts)

    def tokens(self, name: int) -> Tokens:
        return np.frombuffer(bytearray().join(self._pieces(name)), np.uint32)

    def put_chat(self, chat: tuple[list[Any], dict[str, Any]]) -> int:
        messages, variables = chat
        return self._put_pieces(map(pickle.dumps, (variables, *messages)))

    def chat(self, name: int) -> tuple[list[Any], dict[str, Any]]:
        variables, *messages = map(pickle.loads, self._pieces(name))
        return messages, variables

    def _put_pieces(self, pieces: Iterable[bytes]) -> int:
        """A conversation sends its history again and again, so a piece that was put lately is not put again."""
        if len(self._recent) > _REMEMBERED_PIECES:
            self._recent.clear()
        places = array("q")
        for piece in pieces:
            if (key := hash(piece)) not in self._recent:
                self._recent[key] = self.put(piece)
            places.extend(divmod(self._recent[key], 1 << _SIZE_BITS))
        return self.put(places.tobytes())

    def _pieces(self, name: int) -> Iterator[bytes | bytearray]:
        places = array("q", self.get(name))
        return map(self._read, places[::2], places[1::2])


class Spooled(Generic[_Item]):
    """A value for each request, which is fetched when it is asked for. An entry that is no name is the value itself."""

    def __init__(self, entries: Sequence[Any], fetch: Callable[[int], _Item]) -> None:
        self._entries, self._fetch, self._cached = entries, fetch, lru_cache(8)(fetch)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, request: int) -> _Item:
        entry = self._entries[request]
        if isinstance(entry, int):
            return self._cached(entry)
        return cast(_Item, entry if entry is None else entry.copy())

    def __iter__(self) -> Iterator[_Item]:
        return map(self.__getitem__, range(len(self)))

    def take(self, requests: Iterable[int]) -> "Spooled[_Item]":
        return Spooled([self._entries[request] for request in requests], self._fetch)
