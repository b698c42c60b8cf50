"""Builds the test driver, under which the real CUDA host code runs without a GPU."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path


def build(folder):
    """Compile it into `folder` and return the environment variables that make a process load it.

    The top of fake_driver.c lists the variables that change its card or make it fail.
    """
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "libcuda.so.1"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-O3", "-shared", "-fPIC", "-o", library, source], check=True)
    (folder / "libnvidia-ml.so.1").unlink(missing_ok=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library.name)
    search = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, search))}


def missing():
    """What this machine lacks to build and use the test driver, or None."""
    if not shutil.which("gcc"):
        return "needs gcc to build the test driver"
    if not find_spec("cuda") or not find_spec("pynvml"):
        return "needs the cuda extra"
    return None
