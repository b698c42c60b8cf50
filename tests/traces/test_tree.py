"""The prefix tree that holds a log's blocks, against their prefixes written out."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachecliff import InputError, headroom, read_trace
from cachecliff.traces.chain import IdTree, chain
from traces.logs import CHAT, blocks_of, write

IDS = st.lists(st.sampled_from([5, 5, 5, 6]), max_size=9)
FEW = st.integers(0, 2)


@given(st.lists(st.tuples(IDS, FEW, FEW, FEW, FEW, FEW), min_size=1, max_size=14), st.integers(0, 14))
def test_blocks_have_one_id_exactly_if_their_scopes_and_prefixes_agree(requests, cut):
    logged, tips = IdTree(), []
    for part in (requests[:cut], requests[cut:]):
        ids = np.array([each for own, *_ in part for each in own], np.uint64)
        tips += logged.add(ids, np.array([len(own) for own, *_ in part], np.int64)).tolist()
    kept = np.array([len(own) for own, *_ in requests])
    scopes, filled, fills, generated, reply_fills = np.array([rest for _, *rest in requests]).T.copy()
    reply_fills *= 7
    assert logged.ids_of(np.array(tips), kept).tolist() == [each for own, *_ in requests for each in own]
    counts = kept + filled + generated
    labels = {"kept": kept, "fills": fills, "reply_fills": reply_fills}
    labels = labels if filled.any() or generated.any() else {}
    tree = chain(logged, np.array(tips), counts, scopes, generated_counts=generated, **labels)
    prefixes = []
    for own, scope, more, fill, reply, reply_fill in requests:
        whole = [*own, *[fill] * more, *[7 * reply_fill or fill] * reply]
        prefixes += [(scope, *whole[: depth + 1]) for depth in range(len(whole))]
    blocks = tree.expanded(np.zeros_like(counts), counts).tolist()
    assert len(set(zip(blocks, prefixes, strict=True))) == len(set(prefixes)) == tree.firsts[-1]
    assert set(blocks) == set(range(tree.firsts[-1]))


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_conversation_is_one_run_however_many_turns_it_has(newest_first, tmp_path):
    rows = [
        {"timestamp": turn, "input_length": 16 * turn, "hash_ids": [1000 * user + at for at in range(turn)]}
        for turn in range(1, 60)
        for user in range(3)
    ]
    trace = read_trace(write(tmp_path / "log", rows[:: -1 if newest_first else 1]))
    assert np.diff(trace.tree.firsts).tolist() == [59] * 3


def test_billions_of_blocks_are_counted_and_only_refused_when_they_must_be_listed(tmp_path):
    rows = [{"session": turn % 60, "in": 50_000_000} for turn in range(120)]
    trace = read_trace(write(tmp_path / "log", rows), block_tokens=1)
    answer = headroom(trace)
    assert (answer.flat.lookups, answer.flat.distinct_blocks) == (6 * 10**9, 3 * 10**9)
    assert [answer.flat_curve.hits_at(3 * 10**9 - less) for less in (1, 0)] == [0, 3 * 10**9]
    assert answer.engine_curve.hits_at(59 * 50_000_000 + 7) == 60 * 7
    with pytest.raises(InputError, match="has 6,000,000,000 blocks"):
        headroom(trace, optimal=True)


def test_a_trace_can_be_made_from_its_own_arrays():
    trace = read_trace(CHAT)
    again = replace(trace, offsets=trace.offsets, blocks=trace.blocks + 5)
    assert blocks_of(again) == blocks_of(trace)
    assert [end - start for start, end in pairwise(again.offsets)] == trace.to_frame()["blocks"].tolist()
    with pytest.raises(TypeError, match="has no prompts"):
        replace(trace, prompts=1)
