import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachecliff import InputError, headroom
from cachecliff.traces import read_trace
from traces.logs import CHAT, blocks_of, row, write


def sized(tokens, ids, **fields):
    return {"input_length": tokens, "hash_ids": list(range(ids))} | fields


def test_the_examples_are_what_their_generator_writes():
    for name, make in runpy.run_path(str(CHAT.with_name("generate.py")))["EXAMPLES"].items():
        assert CHAT.with_name(name).read_bytes() == make().encode()
        assert read_trace(CHAT.with_name(name)).evidence == "synthetic"


@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.lists(st.integers(0, 2), max_size=6)), min_size=1, max_size=25
    )
)
def test_a_block_is_named_by_its_model_and_whole_prefix(tmp_path_factory, requests):
    log = write(
        tmp_path_factory.getbasetemp() / "chained", [row(ids, model=model) for model, ids in requests]
    )
    names = {}
    expected = [
        [names.setdefault((model, *ids[: depth + 1]), len(names)) for depth in range(len(ids))]
        for model, ids in requests
    ]
    assert blocks_of(read_trace(log, block_tokens=16)) == expected


@pytest.mark.parametrize(
    ("rows", "block_tokens", "partial", "why"),
    [
        ([sized(300, 3), sized(301, 4)], 100, True, "the only size"),
        ([sized(513, 2)], 512, True, "only power of two among the 257 to 512"),
        ([sized(640, 10), sized(703, 10), sized(20, 0)], 64, False, "the only size"),
        ([sized(0, 0), sized(5, 1, block_size=48)], 48, True, "as stated"),
    ],
)
def test_block_size(read, rows, block_tokens, partial, why):
    trace = read(rows)
    assert (trace.block_tokens, trace.partial_blocks) == (block_tokens, partial)
    assert any(why in note for note in trace.assumptions)


@pytest.mark.parametrize(
    ("logs", "options", "message"),
    [
        ([[sized(100, 1)]], {}, "any block size of 100 tokens or more. Give it with --block-tokens"),
        ([[sized(1000, 10)]], {}, "100 tokens or up to 111"),
        ([[sized(5000, 10)]], {"block_tokens": 64}, "line 1: 5,000 tokens with 10 ids .* blocks of 512"),
        (
            [[sized(5000, 10)], [sized(160, 10)]],
            {},
            "log1, line 1: .* blocks of 512 tokens in the rows before",
        ),
        ([[sized(5000, 10), sized(5000, 0)]], {}, "line 2: 5,000 tokens with 0 ids"),
        ([[sized(0, 2)]], {}, "line 1: 0 tokens with 2 ids"),
        (
            [[sized(64, 4, block_size=16)], [sized(64, 2, block_size=32)]],
            {},
            "log1, line 1: has blocks of 32",
        ),
        ([[sized(64, 4, block_size=16)]], {"block_tokens": 17}, "states blocks of 16 tokens, not 17"),
        ([[sized(640, 4, block_size=16)]], {}, "contradict a block size of 16"),
        (
            [[row([1, 2])], [{"input_ids": [1]}]],
            {},
            "log1: is in the tokens format, but .*log0 is in the mooncake",
        ),
        ([[row([1, 2])]], {"cache_generated": True}, "do not show which tokens were generated"),
        ([[{"input_ids": [1]}]], {"cache_generated": True}, "line 1: the reply is not in the log"),
        ([[row([1, 2])]], {"format": "moncake"}, "Did you mean 'mooncake'"),
        ([[row([1, 2])]], {"format": "weka"}, "line 1: requests must be a list"),
        ([[row([1, 2])]], {"columns": {"tme": "x"}}, "Did you mean 'time'"),
        ([[row([1, 2])]], {"columns": {"time": "when"}}, "no column 'when'.* hash_ids"),
        ([[row([1, 2])]], {"block_tokens": 0}, "--block-tokens must be"),
        ([[{"messages": [{"role": "user", "content": "x"}]}]], {}, "Give --tokenizer"),
    ],
)
def test_refusals(read, logs, options, message):
    with pytest.raises(InputError, match=message):
        read(*logs, **options)


def test_bailian_is_in_seconds_and_links_turns_by_parent(read):
    links = [(3, 2), (1, -1), (2, 1), (4, -1), (5, 99), (6, 5)]
    trace = read(
        [row([7, 7], 0.5 * at, chat_id=chat, parent_chat_id=up) for at, (chat, up) in enumerate(links)]
    )
    assert (trace.format, trace.block_tokens, trace.times_s[-1]) == ("bailian", 16, 2.5)
    assert blocks_of(trace)[0] == [0, 1]
    names = trace.conversations.tolist()
    assert list(map(names.index, names)) == [0, 0, 0, 3, 4, 4]


def weka(*requests, scope="local"):
    return [{"id": "c", "block_size": 64, "hash_id_scope": scope, "requests": requests}]


def call(t, ids, model="m"):
    return {"t": t, "model": model, "in": 64 * len(ids) + 3, "out": 1, "hash_ids": ids}


def test_weka_agents_are_timed_from_their_entry_and_share_the_parents_ids(read):
    inner = {"t": 1, "type": "subagent", "requests": [call(0.5, [1], "small")]}
    trace = read(
        weka(call(0, [1]), {"t": 10, "type": "subagent", "requests": [call(5, [1, 2]), inner]}, call(12, [3]))
    )
    assert trace.times_s.tolist() == [0, 11.5, 12, 15]
    assert blocks_of(trace) == [[0], [1], [2], [0, 3]]
    assert any("all start together" in note for note in trace.assumptions)


@pytest.mark.parametrize(("scope", "expected"), [("local", [[0], [1]]), ("global", [[0], [0]])])
def test_weka_scope(read, scope, expected):
    log = weka(call(0, [1]), scope=scope)
    assert blocks_of(read(log, log)) == blocks_of(read(log + log)) == expected


def test_weka_errors_name_the_request(read):
    with pytest.raises(InputError, match="line 1, request 2: in is missing"):
        read(weka(call(0, [1]), call(1, [1]) | {"in": None}))
    with pytest.raises(InputError, match="line 1, entry 1: t is missing"):
        read(weka(call(None, [1])))
    with pytest.raises(InputError, match="is empty"):
        read(weka())


def test_token_ids_count_full_blocks_and_a_salt_keeps_tenants_apart(read):
    rows = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 6, 7], [2, 1, 3, 4], [9], []]
    log = [{"prompt_token_ids": ids} for ids in rows] + [{"prompt_token_ids": [1, 2], "cache_salt": "x"}]
    assert blocks_of(read(log, block_tokens=2)) == [[0, 1], [0, 1, 2], [3, 4], [], [], [5]]


def test_generated_tokens_are_cached_up_to_the_last(read):
    log = [
        {"input_ids": [1, 2, 3], "output_token_ids": [4, 5, 6, 7, 8]},
        {"input_ids": list(range(1, 12)), "output_token_ids": []},
    ]
    assert headroom(read(log, block_tokens=2)).engine.gpu_hit_tokens == 2
    kept = headroom(read(log, block_tokens=2, cache_generated=True))
    assert (kept.engine.gpu_hit_tokens, kept.flat.gpu_hits) == (6, 1)


def test_a_reply_that_cannot_be_in_the_next_prompt_is_not_reused(read):
    table = "session,in,out\na,20,45\nb,20,45\na,70,1\nb,60,1\n"
    assert headroom(read(table)).engine.gpu_hit_tokens == 16 + 16
    assert headroom(read(table, cache_generated=True)).engine.gpu_hit_tokens == 64 + 16


def test_lengths_share_blocks_within_a_conversation_only(read):
    trace = read("session,in\n7,40\n8,40\n7 ,50\nNULL,16\nNULL,16\n7,20\n")
    assert blocks_of(trace) == [[0, 1], [2, 3], [0, 1, 4], [5], [6], [0]]
    assert trace.evidence == "reconstructed"
    notes = " ".join(trace.assumptions)
    assert "one of their own: 2." in notes
    assert "in their conversation: 1." in notes


def test_turns_are_joined_by_length_and_time(read):
    rows = [(5, 16, 16), (6, 32, 1), (7, 32, 1), (1, 64, 1)]
    log = [{"timestamp": time, "isl": isl, "osl": osl} for time, isl, osl in rows]
    assert blocks_of(read(log, format="turns").in_file_order()) == [[0], [0, 1], [2, 3], [4, 5, 6, 7]]
    with pytest.raises(InputError, match=r"reuse cannot be known.*--format turns"):
        read(log)


def test_columns_of_ones_own(read):
    log = [{"who": "a", "usage": {"n": n}, "model": model} for n, model in ((16, "x"), (32, "y"))]
    columns = {"conversation": "WHO", "input": "usage.n"}
    apart = read(log, columns=columns)
    assert blocks_of(apart) == [[0], [1, 2]]
    assert any(note.startswith("Models in the log: 2.") for note in apart.assumptions)
    assert blocks_of(read(log, columns=columns | {"model": ""})) == [[0], [0, 1]]
