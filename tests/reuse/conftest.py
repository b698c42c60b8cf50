import pytest

from cachecliff import diagnose, headroom, read_trace
from cachecliff.traces.details import read_detailed
from reuse.planted import write_tokenizer
from traces.logs import write


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    return {"words": write_tokenizer(folder / "words", 1500), "bytes": write_tokenizer(folder / "bytes", 0)}


@pytest.fixture
def run(tokenizers, tmp_path):
    """The diagnosis of a log, and how many fewer tokens `headroom` computes for the mended one."""

    def call(rows, mended=None, tokens="words", gpu_tokens="10M", **options):
        log, reading = (
            write(tmp_path / "log.jsonl", rows),
            {"tokenizer": tokenizers.get(tokens, tokenizers["words"])},
        )
        if tokens == "ids":
            ids = [{"prompt_token_ids": each.tolist()} for each in read_detailed(log, **reading)[1].tokens]
            answer = diagnose(write(tmp_path / "ids.jsonl", ids), gpu_tokens=gpu_tokens)
        else:
            answer = diagnose(log, gpu_tokens=gpu_tokens, **reading, **options)
        assert answer.hit_tokens + sum(vars(answer.missed_tokens).values()) == answer.prompt_tokens
        assert min(vars(answer.missed_tokens).values()) >= 0
        assert (
            sum(each.recoverable_tokens for each in answer.breaks) <= answer.prompt_tokens - answer.hit_tokens
        )
        if mended is None:
            return answer, 0
        after = headroom(
            read_trace(write(tmp_path / "mended.jsonl", mended), **reading), gpu_tokens=gpu_tokens
        ).engine
        return answer, (answer.prompt_tokens - answer.hit_tokens) - (
            after.prompt_tokens - after.gpu_hit_tokens
        )

    return call
