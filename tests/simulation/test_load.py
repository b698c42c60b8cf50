"""More users, steady sessions, and the worst window."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cachecliff import InputError, read_trace
from cachecliff import simulate as answer_for
from cachecliff.serving.step_time import LinearStep
from cachecliff.simulator import Deployment, Load, simulate, workload_of
from cachecliff.simulator.windows import window_bounds, worst_windows
from cachecliff.simulator.workload import common_blocks
from simulation.cases import REFERENCES, TEN_MS, trace_of

SERVER = Deployment(step_time=LinearStep(0.005, 2e-5, 0, 0).step_time())
SYSTEM = [0, 1, 2]


def chats(count=40, turns=4, named=True, copy=0):
    """Each conversation starts with the one system prompt, and gains two blocks a turn. A copy has other ones."""
    rng, rows = np.random.default_rng(0), []
    for chat in range(count):
        start_s, own = rng.random() * 100, 3 + 2 * turns * (chat + count * copy)
        for turn in range(turns):
            rows.append((start_s + 3.0 * turn, chat, [*SYSTEM, *range(own, own + 2 * turn + 2)]))
    times_s, names, ids = zip(*sorted(rows), strict=True)
    more = {"conversations": np.array(names)} if named else {}
    lengths = [16 * len(one) for one in ids]
    return trace_of(ids, lengths, [20] * len(ids), np.array(times_s) - times_s[0], 16, **more), ids


@pytest.mark.parametrize("named", [True, False])
def test_only_the_system_prompt_is_common(named):
    assert set(common_blocks(chats(named=named)[0])) == {len(SYSTEM)}


@pytest.mark.parametrize("named", [True, False])
def test_ten_times_the_users_are_ten_shifted_copies_of_the_log(named):
    trace, _ = chats(named=named)
    period_s = trace.times_s.max() * trace.requests / (trace.requests - 1)
    rows = sorted(
        ((time_s + copy * period_s / 10) % period_s, ids)
        for copy in range(10)
        for time_s, ids in zip(trace.times_s, chats(copy=copy)[1], strict=True)
    )
    times_s, ids = zip(*rows, strict=True)
    written_out = trace_of(ids, [16 * len(one) for one in ids], [20] * len(ids), times_s, 16)
    tight = replace(SERVER, gpu_blocks=200)
    ours, theirs = simulate(tight, workload_of(trace, users=10)), simulate(tight, workload_of(written_out))
    assert ours.cached_tokens.tolist() == theirs.cached_tokens.tolist()
    assert ours.finish_s == pytest.approx(theirs.finish_s, abs=1e-6)
    assert ours.hit_rate < simulate(tight, workload_of(trace, rate_scale=10)).hit_rate - 0.05


@pytest.mark.parametrize("named", [True, False])
def test_a_fraction_of_a_copy_is_whole_conversations(named):
    trace, _ = chats(named=named)
    workload = workload_of(trace, users=1.25)
    drawn = chats()[0].conversations[workload.rows[workload.copies == 1]]
    assert np.unique(drawn, return_counts=True)[1].tolist() == [4] * 10


def test_more_users_keep_the_peak_of_a_day():
    times_s = np.sort(np.concatenate((np.linspace(0, 86_400, 1000), np.linspace(40_000, 41_800, 1000))))
    trace = trace_of([[]] * 2000, [10] * 2000, [1] * 2000, times_s, 16)
    starts_s = workload_of(trace, users=10).starts_s
    assert np.sum((starts_s > 40_500) & (starts_s < 41_500)) == pytest.approx(10 * 1000 / 1.8, rel=0.03)


def test_steady_sessions_obey_littles_law_and_do_not_depend_on_the_time_simulated():
    trace, _ = chats(count=6)
    short, long = (simulate(SERVER, workload_of(trace, sessions=100, repeat=copies)) for copies in (1, 420))
    assert long.requests > 2 * short.requests
    for run in (short, long):
        cycle_s = run.e2e_s.mean + 3.0 * 3 / 4
        assert run.requests / np.ptp(run.arrival_s) == pytest.approx(100 / cycle_s, rel=0.02)
        # Of 32 blocks in a conversation's four prompts, 8 are new.
        assert run.hit_rate == pytest.approx(24 / 32, abs=0.005)
    assert short.tpot_s.mean == pytest.approx(long.tpot_s.mean, rel=0.01)
    assert short.output_tokens_per_s == pytest.approx(long.output_tokens_per_s, rel=0.01)


def test_with_no_warm_up_exactly_the_copies_run_from_cold():
    trace, _ = chats(count=6)
    run = simulate(SERVER, workload_of(trace, sessions=1, repeat=3, warmup=0))
    assert (run.requests, np.sum(run.cached_tokens == 0)) == (3 * trace.requests, 3)


def test_the_worst_window_finds_a_peak_that_the_whole_log_hides():
    times_s = np.sort(np.concatenate((np.linspace(0, 20_000, 20_000), np.linspace(9000, 9001, 150))))
    trace = trace_of([[]] * len(times_s), [2000] * len(times_s), [2] * len(times_s), times_s, 16)
    run = simulate(SERVER, workload_of(trace))
    worst, _ = worst_windows(run)
    assert worst.start_s < 9000 < worst.end_s and worst.ttft_p99_s > 20 * run.ttft_s.p99
    whole = simulate(SERVER, workload_of(trace, window_s=np.inf))
    assert worst_windows(whole)[0].ttft_p99_s == whole.ttft_s.p99


@pytest.mark.parametrize("seed", range(20))
def test_windows_cover_every_request_and_are_long_enough(seed):
    rng = np.random.default_rng(seed)
    arrival_s = np.cumsum(rng.exponential(rng.choice([0.01, 1, 100]), rng.integers(1, 5000)))
    bounds, covered = window_bounds(arrival_s, Load()), np.zeros(len(arrival_s), bool)
    for part in bounds:
        covered[part] = True
        assert part.stop - part.start >= min(500, len(arrival_s))
    assert covered.all()


def test_the_answer_says_what_it_was_given_and_names_each_row(cli, tmp_path):
    rows = [
        "timestamp_s,input_tokens,output_tokens,status",
        "4,30,5,200",
        "0,10,5,200",
        "2,20,5,429",
        "6,900,5,200",
    ]
    (log := tmp_path / "log.csv").write_text("\n".join(rows))
    asked = ("simulate", log, "--step-time", REFERENCES / "slow.json", "--max-model-len", 100, "--no-range")
    said = " ".join(cli(*asked).out.split())
    assert "Load: 4 requests over 6 s, 0.5 a second, with the 1 that the logged server turned away." in said
    assert "Left out: 1 overlong request." in said
    assert json.loads(cli(*asked, "--json").out)["range"] is None
    frame = answer_for(log, step_time=REFERENCES / "slow.json", ttl=300.0).to_frame()
    assert dict(zip(frame.row, frame.prompt_tokens, strict=True)) == {1: 10, 2: 20, 0: 30, 3: 900}


def test_a_load_past_the_limit_is_refused_before_it_is_built():
    with pytest.raises(InputError, match="at most 50,000,000"):
        workload_of(read_trace(REFERENCES / "chats.jsonl"), users=1e6)


@pytest.mark.parametrize(
    "load",
    [{"concurrency": 1}, {"sessions": 1, "warmup": 0}, {"sessions": 1}],
    ids=["clients", "cold", "steady"],
)
@pytest.mark.parametrize("prefill_replicas", [0, 1])
def test_a_client_gets_the_replies_to_one_prompt_together_and_then_goes_on(load, prefill_replicas):
    more = {"conversations": np.zeros(2, np.int64), "replies": np.array([3, 1])}
    trace = trace_of([[0], [0, 1]], [17, 33], [10, 5], [0, 0], 16, **more)
    run = simulate(
        Deployment(step_time=TEN_MS, prefill_replicas=prefill_replicas), workload_of(trace, **load)
    )
    first = next(at for at in range(run.requests) if (run.prompt_tokens[at : at + 3] == 17).all())
    replies, later = slice(first, first + 3), first + 3
    assert np.ptp(run.arrival_s[replies]) == 0 and run.prompt_tokens[later] == 33
    assert run.arrival_s[later] == run.finish_s[replies].max()
    assert run.served.all() and run.requests == run.workload.counted_requests
