import pytest

from reuse.planted import write_tokenizer


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    return {"words": write_tokenizer(folder / "words", 1500), "bytes": write_tokenizer(folder / "bytes", 0)}
