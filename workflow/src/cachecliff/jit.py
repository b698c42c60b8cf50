"""How the hot loops are compiled. Starting numba is most of a short run, so little of it is started."""

import sys
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

_Arrays = TypeVar("_Arrays")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Counting references to arrays would cost a program of many small functions most of its time.
_BARE = {"_nrt": False, "error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True, "no_rewrites": True}
_REFERENCES = Path(__file__).with_name("references.py")
_PARTS: list[Callable[..., Any]] = []


def compiled(function: _Function) -> _Function:
    """Compile on first use, keep the machine code on disk, and let other threads run meanwhile."""
    return cast(_Function, _Kernel(function))


def part(function: _Function) -> _Function:
    """A function that only a `program` calls. It is compiled into that, and needs no cache of its own."""
    _PARTS.append(function)
    return function


def program(function: _Function) -> _Function:
    """As `compiled`, for a function that allocates nothing and calls the `part`s declared before it."""
    parts = tuple(_PARTS)
    _PARTS.clear()
    return cast(_Function, _Kernel(function, parts))


def by_reference(arrays: _Arrays) -> _Arrays:
    """In a `program`: a named tuple of arrays, in a form that costs nothing to pass to its parts."""
    return arrays


def _register(parts: tuple[Callable[..., Any], ...]) -> None:
    if parts:
        from numba.extending import register_jitable

        if sys.stderr.isatty():
            print("Compiling, which takes some 15 seconds and happens only once.", file=sys.stderr)
        import_module("cachecliff.references")
        for one in parts:
            register_jitable(**_BARE)(one)


class _Kernel:
    """Imports numba at the first call, by when another thread is already hashing the log."""

    def __init__(self, function: Callable[..., Any], parts: tuple[Callable[..., Any], ...] = ()) -> None:
        self._function, self._parts = function, parts

    def __call__(self, *arguments: Any) -> Any:
        return self._dispatcher(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """Lets one kernel call another."""
        return self._dispatcher._numba_type_

    @cached_property
    def _dispatcher(self) -> Any:
        from numba import njit
        from numba.core.caching import FunctionCache
        from numba.core.runtime import rtsys

        parts, files = self._parts, sorted({Path(one.__code__.co_filename) for one in self._parts})

        class LoadWithoutCompiler(FunctionCache):  # type: ignore[misc]
            """Cached code needs only numba's runtime. The compiler, which imports SciPy, starts on a miss."""

            def load_overload(self, signature: Any, context: Any) -> Any:
                rtsys.initialize(context)
                if (loaded := self._load_overload(signature, context)) is None:
                    _register(parts)
                return loaded

        dispatcher = njit(cache=True, **(_BARE if parts else {"nogil": True}))(self._function)
        # The names are numba's own. A release without them only starts half a second later.
        if hasattr(FunctionCache, "_load_overload"):
            dispatcher._cache = LoadWithoutCompiler(self._function)
        else:
            _register(parts)
        if files:
            # Left to itself, numba notices a change only in the program's own file.
            index = dispatcher._cache._cache_file
            index._source_stamp = (index._source_stamp, [file.read_bytes() for file in (*files, _REFERENCES)])
        return dispatcher
