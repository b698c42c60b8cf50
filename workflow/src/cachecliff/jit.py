"""How the hot loops are compiled. Starting numba is most of a short run, so little of it is started.

With NUMBA_DISABLE_JIT=1 they run as the plain Python that they are, and can be debugged.
"""

import hashlib
import itertools
import os
import pickle
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, wraps
from inspect import isfunction
from pathlib import Path
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Counting references to arrays would cost a program of many small functions most of its time.
_BARE = {"_nrt": False, "error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True, "no_rewrites": True}


def compiled(function: _Function) -> _Function:
    """Compile on first use, keep the machine code on disk, and let other threads run meanwhile."""
    return cast(_Function, _Kernel(function, whole_package=False))


def program(function: _Function) -> _Function:
    """As `compiled`, for a function that allocates nothing and may call any other of its package.

    It may also call the methods of the package's named tuples. Only those of the tuples that it is given are
    compiled, once for each set of their classes. Such a tuple needs a field: numba takes an empty one for none.
    """
    return cast(_Function, _Kernel(function, whole_package=True))


@cache
def _teach(package: str) -> None:
    """Make the package's functions and methods known to numba, which compiles each when it meets a call."""
    from numba import types
    from numba.extending import overload_method, register_jitable

    from cachecliff.linking import PART

    methods: dict[str, Callable[..., Any]] = {}
    options = _BARE | {"pipeline_class": PART}
    for name, module in list(sys.modules.items()):
        for one in vars(module).values() if f"{name}.".startswith(f"{package}.") else ():
            if isfunction(one) and one.__module__ == name:
                register_jitable(**options)(one)
            elif isinstance(one, type) and issubclass(one, tuple):
                methods |= {
                    key: value for key, value in vars(one).items() if isfunction(value) and key[0] != "_"
                }

    def finder(like: Callable[..., Any]) -> Callable[..., Any]:
        """Methods of one name have the same parameters."""
        return wraps(like)(lambda owner, *_: getattr(owner.instance_class, like.__name__, None))

    for name, method in methods.items():
        overload_method(types.BaseNamedTuple, name, jit_options=options, strict=False)(finder(method))


def _folders(source: Path) -> Iterator[Path]:
    """Where machine code is kept, best first. The last is for a user with no home to write to."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    else:
        yield source.parent / "__pycache__"
    with suppress(RuntimeError):  # Raised where the user has no home at all.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cachecliff/compiled"
    with suppress(OSError):
        spare = Path(tempfile.gettempdir()) / f"cachecliff-{os.getuid()}"
        spare.mkdir(0o700, exist_ok=True)
        # What is loaded from it is run, so nobody else may be able to write there.
        if (status := spare.lstat()).st_uid == os.getuid() and not status.st_mode & 0o022:
            yield spare


class _Shelf:
    """A function's machine code on disk, in place of numba's cache.

    That one notices a change only in the function's own file, starts the compiler (and SciPy) even on a hit,
    and fails on a damaged file or with nowhere to write. Here a file is named for all that went into it.
    """

    cache_path = None

    def __init__(self, function: Callable[..., Any], whole_package: bool) -> None:
        self._source = Path(function.__code__.co_filename)
        self._name = f"{function.__module__}.{function.__name__}"
        self._package = function.__module__.rpartition(".")[0] if whole_package else None
        files = sorted(self._source.parent.rglob("*.py")) if whole_package else [self._source]
        self._stamp = _digest(b"".join(file.read_bytes() for file in (*files, Path(__file__)))).hex()[:16]

    def _file(self, signature: Any, codegen: Any) -> str:
        import numba

        key = (signature, codegen.magic_tuple(), numba.__version__, numba.config.BOUNDSCHECK, sys.version)
        return f"{self._name}.{self._stamp}.{_digest(repr(key).encode()).hex()[:16]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        from numba.core.bytecode import FunctionIdentity
        from numba.core.compiler import CompileResult
        from numba.core.runtime import rtsys

        rtsys.initialize(context)
        for folder in _folders(self._source):
            with suppress(OSError):
                kept = (folder / self._file(signature, context.codegen())).read_bytes()
                if kept[:32] == _digest(kept[32:]):
                    return CompileResult._rebuild(context, *pickle.loads(kept[32:]))
        # numba names symbols by a counter. Code from two processes, loaded into a third, must not share any.
        FunctionIdentity._unique_ids = itertools.count(secrets.randbits(48))
        if self._package:
            print("Compiling the simulator, which takes up to half a minute, once.", file=sys.stderr)
            _teach(self._package)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        from numba.core.serialize import dumps

        code, name = dumps(result._reduce()), self._file(signature, result.codegen)
        for folder in _folders(self._source):
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                # Only beside the source is other code known to be stale. Elsewhere it may be another install's.
                for old in folder.glob(f"{self._name}.*") if folder.name == "__pycache__" else ():
                    if self._stamp not in old.name:
                        old.unlink(missing_ok=True)
                (folder / name).write_bytes(_digest(code) + code)
                return


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class _Kernel:
    """Imports numba at the first call, by when another thread is already hashing the log."""

    def __init__(self, function: Callable[..., Any], whole_package: bool) -> None:
        self.plain, self._whole_package = function, whole_package

    def __call__(self, *arguments: Any) -> Any:
        return self._dispatcher(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """Lets one kernel call another."""
        return self._dispatcher._numba_type_

    @cached_property
    def _dispatcher(self) -> Any:
        from numba import njit

        options: dict[str, Any] = {"nogil": True}
        if self._whole_package:
            from cachecliff.linking import WHOLE

            options = _BARE | {"pipeline_class": WHOLE}
        dispatcher = njit(**options)(self.plain)
        if dispatcher is not self.plain:
            dispatcher._cache = _Shelf(self.plain, self._whole_package)
        return dispatcher
