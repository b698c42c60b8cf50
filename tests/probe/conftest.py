import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from probe import fake_driver

# Enough levels and repeats for every code path, on a card small enough to be quick.
SMALL_GPU = {"device": "cuda", "blobs": [0.5, 1], "levels": [0, 0.4, 0.8, 1.2], "repeats": 5}


@pytest.fixture(scope="session")
def driver_environment(tmp_path_factory, unavailable):
    if reason := fake_driver.missing():
        unavailable(reason)
    return fake_driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def on_test_driver(driver_environment, tmp_path_factory):
    """Run `python -m cachecliff.probe` on the test driver. Keywords are environment variables."""

    def run(protocol=SMALL_GPU, **environment):
        folder = tmp_path_factory.mktemp("run")
        seal, output, log = folder / "seal.json", folder / "out.json", folder / "calls.log"
        seal.write_text(json.dumps({"format": "cachecliff.seal", "version": 1, "protocol": protocol}))
        log.touch()
        done = subprocess.run(
            [sys.executable, "-m", "cachecliff.probe", "--device", "cuda", "--seal", seal, "-o", output],
            env=os.environ | driver_environment | {"FAKE_CUDA_LOG": str(log)} | environment,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr, done.stderr
        calls = [_parse_call(line) for line in log.read_text().splitlines()]
        return SimpleNamespace(code=done.returncode, err=done.stderr, seal=seal, output=output, calls=calls)

    return run


@pytest.fixture(scope="session")
def on_cache(driver_environment):
    """Measure one protocol on each variant of the test driver's set-associative cache, in one process."""

    def run(protocol, l2_bytes, variants):
        cases = json.dumps([[protocol, words] for words in variants])
        lines = subprocess.check_output(
            [sys.executable, Path(__file__).with_name("on_cache.py"), cases],
            env=os.environ | driver_environment | {"FAKE_CUDA_L2": str(l2_bytes)},
        ).splitlines()
        return dict(zip(variants, map(json.loads, lines), strict=True))

    return run


def _parse_call(line):
    """A launch is named after its kernel. A bare number is the call's `value`."""
    name, *words = line.split()
    if name == "cuLaunchKernelEx":
        name = words.pop(0)
    pairs = (word.rpartition("=") for word in words)
    return SimpleNamespace(name=name, **{key or "value": float(value) for key, _, value in pairs})
