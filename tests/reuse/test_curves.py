"""The one-pass curves against slow, obvious simulators."""

from functools import cache
from itertools import combinations
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachecliff import InputError, headroom
from cachecliff.reuse import arrange, engine_curve, flat_curve, hit_tokens
from cachecliff.reuse.optimum import engine_optimum, flat_optimum
from cachecliff.traces import read_trace
from traces.logs import CHAT, blocks_of, write

B = 2


def requests_of(most_tokens, most_requests):
    tokens = st.lists(st.sampled_from([0, 0, 0, 1]), max_size=most_tokens)
    return st.lists(st.tuples(tokens, tokens), min_size=1, max_size=most_requests)


def prefixes(tokens, size=B, partial=False):
    return [tuple(tokens[:end]) for end in range(size, len(tokens) + (size if partial else 1), size)]


def slow_flat(requests, capacity, warmup):
    held, hits = [], 0
    for index, blocks in enumerate(requests):
        for block in map(hash, blocks):
            hits += block in held and index >= warmup
            held = [block, *(other for other in held if other != block)][:capacity]
    return hits


def cached_prefix(prompt, held):
    usable = [*prefixes(prompt[:-1]), None]
    return B * next(depth for depth, block in enumerate(usable) if block not in held)


def slow_engine(requests, capacity, generated):
    held, hits = [], []
    for prompt, reply in requests:
        hits.append(cached_prefix(prompt, set(held)))
        own = prefixes(prompt + reply[:-1] if generated else prompt)
        held = list(dict.fromkeys(own + held))[:capacity]
    return hits


@pytest.fixture(scope="module")
def trace_of(tmp_path_factory):
    path = tmp_path_factory.mktemp("curves") / "log"

    def read(requests, kind, size=B):
        if kind == "hashes":
            ids = [[str(block) for block in prefixes(prompt, size, partial=True)] for prompt, _ in requests]
            rows = [
                {"input_length": len(p), "hash_ids": own} for (p, _), own in zip(requests, ids, strict=True)
            ]
        else:
            rows = [{"input_ids": prompt, "output_ids": reply} for prompt, reply in requests]
        return read_trace(write(path, rows), block_tokens=size, cache_generated=kind == "generated")

    return read


KINDS = st.sampled_from(["hashes", "tokens", "generated"])


def check_every_capacity(trace, requests, kind, warmup):
    flat, engine = flat_curve(trace, warmup), engine_curve(trace, warmup)
    lookups = [prefixes(prompt, partial=kind == "hashes") for prompt, _ in requests]
    for capacity in range(trace.block_count + 2):
        assert flat.hits_at(capacity) == slow_flat(lookups, capacity, warmup)
        each = slow_engine(requests, capacity, kind == "generated")
        assert engine.hits_at(capacity) == sum(each[warmup:])
        assert hit_tokens(trace, capacity).tolist() == each
    assert engine.reachable == hit_tokens(trace)[warmup:].sum()
    assert engine.hits_in(np.arange(engine.level_blocks + 1)).tolist() == [
        engine.hits_at(at) for at in range(engine.level_blocks + 1)
    ]


@given(requests_of(12, 14), KINDS, st.integers(0, 3))
def test_both_curves_equal_a_simulator_at_every_capacity(trace_of, requests, kind, warmup):
    check_every_capacity(trace_of(requests, kind), requests, kind, warmup % len(requests))


@pytest.mark.parametrize("kind", ["hashes", "generated"])
def test_long_prompts_that_cover_parts_of_each_other(trace_of, kind):
    draw = Random(5)
    stems = [[stem] + [0] * length for stem, length in enumerate((150, 9, 30))]
    requests = [(draw.choice(stems)[: draw.randrange(1, 200)], [draw.randrange(2)] * 4) for _ in range(24)]
    check_every_capacity(trace_of(requests, kind), requests, kind, 0)


@given(requests_of(7, 6), KINDS, st.integers(0, 3), st.integers(0, 2))
def test_the_optimum_equals_a_search_of_every_choice(trace_of, requests, kind, capacity, warmup):
    warmup %= len(requests)
    lookups = [
        (b, at >= warmup) for at, (p, _) in enumerate(requests) for b in prefixes(p, partial=kind == "hashes")
    ]

    def choices(blocks, size):
        return map(frozenset, combinations(blocks, min(size, len(blocks))))

    @cache
    def best_flat(at, held):
        if at == len(lookups) or not capacity:
            return 0
        block, counted = lookups[at]
        rest = max(best_flat(at + 1, kept | {block}) for kept in choices(held - {block}, capacity - 1))
        return (counted and block in held) + rest

    @cache
    def best_engine(at, held):
        if at == len(requests):
            return 0
        prompt, reply = requests[at]
        own = set(prefixes(prompt + reply[:-1] if kind == "generated" else prompt))
        rest = max(best_engine(at + 1, kept) for kept in choices(held | own, capacity))
        return (at >= warmup) * cached_prefix(prompt, held) + rest

    trace = trace_of(requests, kind)
    assert flat_optimum(trace, capacity, warmup) == best_flat(0, frozenset())
    assert engine_optimum(trace, capacity, warmup) == best_engine(0, frozenset())


@given(requests_of(16, 10), KINDS, st.sampled_from([4, 6]))
def test_regrouping_equals_cutting_larger_blocks(trace_of, requests, kind, size):
    regrouped, direct = arrange(trace_of(requests, kind), regroup=size), trace_of(requests, kind, size)
    assert blocks_of(regrouped) == blocks_of(direct)
    ours, theirs = (engine_curve(each) for each in (regrouped, direct))
    assert (ours.corners.tolist(), ours.corner_hits.tolist()) == (
        theirs.corners.tolist(),
        theirs.corner_hits.tolist(),
    )


@pytest.mark.parametrize("capacity", [7, 128, 900])
def test_the_flat_count_equals_libcachesims(capacity, tmp_path):
    import libcachesim

    trace = read_trace(CHAT)
    blocks = trace.blocks.tolist()
    records = np.zeros(len(blocks), [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
    records["id"], records["size"], upcoming = blocks, 1, {}
    for at in reversed(range(len(blocks))):
        records["next"][at], upcoming[blocks[at]] = upcoming.get(blocks[at], -1), at + 1
    records.tofile(tmp_path / "ids")
    flat = headroom(trace, gpu_blocks=capacity, optimal=True).flat
    for policy, hits in ((libcachesim.LRU, flat.gpu_hits), (libcachesim.Belady, flat.optimal_hits)):
        reader = libcachesim.TraceReader(str(tmp_path / "ids"), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
        miss_rate, _ = policy(capacity, hashpower=12).process_trace(reader)
        assert round((1 - miss_rate) * len(blocks)) == hits


def test_a_capture_is_the_smallest_capacity_that_wins_its_share():
    answer = headroom(read_trace(CHAT), tier_tokens=100 * 512)
    for count, curve in ((answer.flat, answer.flat_curve), (answer.engine, answer.engine_curve)):
        gpu = curve.hits_at(128)
        assert [capture.percent for capture in count.captures] == [50, 90, 99]
        for capture in count.captures:
            short, enough = (curve.hits_at(capture.total_blocks - less) - gpu for less in (1, 0))
            assert short < capture.percent / 100 * (curve.reachable - gpu) <= enough
        assert count.tier_hit_rate == curve.hits_at(228) / curve.total


@pytest.mark.parametrize(
    ("at_once", "expected"), [(1, "aaabccd"), (2, "abacacd"), (3, "abcadca"), (99, "abcdaca")]
)
def test_interleaving(at_once, expected, tmp_path):
    table = "session,in\n" + "".join(f"{name},{100 + at}\n" for at, name in enumerate("abaccda"))
    mixed = arrange(read_trace(write(tmp_path / "log", table)), interleave=at_once)
    assert "".join("abaccda"[at] for at in mixed.file_positions) == expected
    assert [at for at in mixed.file_positions if at in (0, 2, 6)] == [0, 2, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regroup": 64}, "multiple of 512"),
        ({"regroup": 0}, "multiple of 512"),
        ({"requests": 0}, "--requests"),
        ({"interleave": 0}, "--interleave"),
        ({"order": "tiem"}, "Did you mean 'time'"),
        ({"gpu_tokens": 1, "gpu_blocks": 1}, "not both"),
        ({"gpu_blocks": -1}, "--gpu-blocks"),
        ({"warmup": 5, "requests": 5}, "leaves none"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        headroom(read_trace(CHAT), **options)


def test_a_path_is_read_and_a_fraction_is_refused():
    assert headroom(CHAT, block_tokens=512) == headroom(read_trace(CHAT, block_tokens=512))
    with pytest.raises(InputError, match="has been read"):
        headroom(read_trace(CHAT), block_tokens=512)
    with pytest.raises(InputError, match="not a whole number"):
        headroom(read_trace(CHAT), gpu_tokens=1.5)
    assert headroom(read_trace(CHAT), gpu_tokens=np.int64(1024)).gpu_blocks == 2


def test_an_answer_in_a_notebook():
    answer = headroom(read_trace(CHAT), gpu_tokens="64k", tier_tokens="131,072")
    assert (answer.gpu_blocks, answer.tier_blocks) == (125, 256)
    assert len(repr(answer).splitlines()) == 3
    rates = answer.to_frame().set_index("capacity_tokens")
    assert rates.loc[64_000].tolist() == [answer.engine.gpu_hit_rate, answer.flat.gpu_hit_rate]
    assert rates.iloc[-1].tolist() == [answer.engine.ceiling, answer.flat.ceiling]
