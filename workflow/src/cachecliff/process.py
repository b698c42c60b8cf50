"""Settings for a process that cachecliff itself starts. Importing the library applies none of them."""

import atexit
import gc
import io
import os
import sys
from functools import cache


@cache
def tune() -> None:
    """Call it before NumPy is imported."""
    # One BLAS thread, so that sums are taken in the same order everywhere.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    # Importing, compiling and parsing make many objects and few cycles, so look for those rarely, and not at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def tuned_python(module: str) -> list[str]:
    """A command that calls the `main` of one of our own modules or Snakemake's, after `tune`."""
    start = f"from {__name__} import tune; tune(); from {module} import main; main()"
    return [sys.executable, "-P", "-c", f"import sys; sys.argv[0] = {module!r}; {start}"]


def use_utf8() -> None:
    """For a command's entry point. Logs, pages and JSON are UTF-8, whatever the locale says."""
    os.environ["PYTHONUTF8"] = "1"
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        # The arguments have been decoded as ASCII already, so only a new start gets file names right.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A terminal keeps the encoding that it says it has.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
