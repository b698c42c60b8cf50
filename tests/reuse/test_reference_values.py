"""Counts on the public traces, from a slow implementation written separately."""

import pytest

from cachecliff import headroom
from cachecliff.traces import read_trace


def counts(answer):
    flat, engine = answer.flat, answer.engine
    return flat.lookups, flat.distinct_blocks, flat.gpu_hits, engine.prompt_tokens, engine.gpu_hit_tokens


@pytest.mark.parametrize(
    ("requests", "gpu_blocks", "expected", "headroom_pp"),
    [
        (600, 1_024, (16_495, 13_712, 638, 8_293_542, 326_656), 13.004),
        (600, 128, (16_495, 13_712, 578, 8_293_542, 306_688), 13.368),
        (None, 128, (288_500, 182_790, 11_825, 144_793_823, 6_183_936), 32.542),
        (None, 8_192, (288_500, 182_790, 52_270, 144_793_823, 27_846_144), 18.523),
        (None, 10**12, (288_500, 182_790, 105_710, 144_793_823, 54_063_104), 0),
    ],
)
def test_mooncake(real_file, requests, gpu_blocks, expected, headroom_pp):
    trace = read_trace(real_file("mooncake/conversation_trace.jsonl"))
    answer = headroom(trace, gpu_blocks=gpu_blocks, requests=requests)
    assert (counts(answer), round(answer.flat.headroom_pp, 3)) == (expected, headroom_pp)


def test_wildchat(real_file):
    trace = read_trace(real_file("wildchat/week_lengths.jsonl"), format="turns")
    for size, (lookups, distinct, file_hits, time_hits) in {
        16: (5_497_499, 1_325_503, 4_127_157, 2_711_000),
        64: (1_361_891, 326_454, 1_024_231, 672_571),
        512: (158_557, 36_217, 121_070, 81_248),
    }.items():
        assert counts(headroom(trace, regroup=size, order="file"))[:3] == (lookups, distinct, file_hits)
        assert counts(headroom(trace, regroup=size))[:3] == (lookups, distinct, time_hits)
    assert headroom(trace, regroup=512, interleave=1).flat.gpu_hits == 121_070


def test_weka(real_file):
    answer = headroom(read_trace(real_file("weka")), gpu_blocks=1_024)
    assert (answer.requests, *counts(answer)) == (515, 567_172, 56_944, 16_886, 36_316_057, 2_982_208)
