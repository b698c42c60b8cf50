import shutil

import pytest

from dispatch.fixtures import gate, run, start
from servers import tiny_llama
from slurm.conftest import slurm

__all__ = ["gate", "run", "slurm", "start"]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, unavailable):
    """A folder with a model for llama.cpp's server, and its tokenizer."""
    for program in ("aiperf", "llama-server"):
        if not shutil.which(program):
            unavailable(f"needs {program} on PATH. .ci/servers installs it")
    folder = tmp_path_factory.mktemp("tiny")
    tiny_llama.write_model(folder / "tiny.gguf")
    tiny_llama.write_tokenizer(folder / "tokenizer")
    return folder
