"""`convert --to mooncake`."""

import json
import shlex

import numpy as np
import pytest

import cachecliff
from cachecliff.runner.home import HOME

LOG = HOME / "resources/examples/chat.jsonl"


def converted(tmp_path, log=LOG, **keys):
    done = cachecliff.convert(log, tmp_path / "replay.jsonl", to="mooncake", force=True, **keys)
    return done, [json.loads(line) for line in done.path.read_text().splitlines()]


def hits(log, **keys):
    return cachecliff.simulate(log, model="llama-3.1-8b", gpu="h100", range=False, **keys).run.cached_tokens


def test_the_whole_log_keeps_its_times_lengths_sessions_and_hits(tmp_path):
    done, rows = converted(tmp_path)
    before, after = cachecliff.read_trace(LOG), cachecliff.read_trace(done.path)
    for column in ("times_s", "prompt_tokens", "output_tokens"):
        assert getattr(after, column) == pytest.approx(getattr(before, column))
    pairs = set(zip(before.conversations, after.conversations, strict=True))
    assert len(pairs) == len(set(before.conversations)) == len(set(after.conversations))
    assert (hits(done.path) == hits(LOG)).all()
    assert after.evidence == "synthetic"
    # aiperf would join rows of one session_id into ever longer prompts.
    assert not any("session_id" in row for row in rows)
    assert shlex.split(done.command)[:2] == ["aiperf", "profile"]
    assert "--isl-block-size 512 --fixed-schedule" in done.command


def test_more_users_hit_as_simulate_says(tmp_path):
    assert (hits(converted(tmp_path, users=2)[0].path, ties="keep") == hits(LOG, users=2)).all()


def test_a_window_is_the_busiest_unless_it_is_placed(tmp_path):
    def tokens(**keys):
        rows = converted(tmp_path, window="2min", **keys)[1]
        assert rows[0]["timestamp"] == 0 < rows[-1]["timestamp"] < 120_000
        return sum(row["input_length"] + row["output_length"] for row in rows)

    assert tokens() >= max(tokens(start=start) for start in ("0", "2min", "5min", "9min"))


def test_one_replicas_share_is_whole_conversations(tmp_path):
    def sessions(rows):
        found = {}
        for row in rows:
            found.setdefault(row["conversation_id"], []).append(row["input_length"])
        return {tuple(lengths) for lengths in found.values()}

    every, share = sessions(converted(tmp_path)[1]), sessions(converted(tmp_path, replicas=4)[1])
    assert share < every
    assert len(share) == pytest.approx(len(every) / 4, abs=1)


def test_turns_add_up_to_the_logs_prompts_and_wait_their_think_times(tmp_path):
    logged = [
        {"timestamp": 0, "input_length": 64, "hash_ids": [1, 2], "api_time": 1},
        {"timestamp": 4000, "input_length": 128, "hash_ids": [1, 2, 3, 4], "api_time": 1},
        {"timestamp": 9000, "input_length": 160, "hash_ids": [1, 7, 8, 9, 10], "api_time": 1},
    ]
    log = tmp_path / "log.jsonl"
    log.write_text(
        "".join(json.dumps(row | {"session_id": "a", "output_length": 10}) + "\n" for row in logged)
    )
    done, rows = converted(tmp_path, log, turns=True)
    assert [(row["session_id"], row["input_length"], row.get("delay")) for row in rows] == [
        ("s0", 64, None),
        ("s0", 54, 3000),
        ("s2", 160, None),
    ]
    assert cachecliff.read_trace(done.path, ids="turn").prompt_tokens.tolist() == [64, 128, 160]


def test_no_id_has_two_lengths_and_no_name_or_text_is_kept(tmp_path):
    rows = [
        {"timestamp": 1000 * n, "input_length": length, "hash_ids": [5, 6]}
        for n, length in enumerate((40, 50, 64))
    ]
    log = tmp_path / "log.jsonl"
    log.write_text(
        "".join(json.dumps(row | {"session_id": "alice", "output_length": 3}) + "\n" for row in rows)
    )
    done, rows = converted(tmp_path, log, block_tokens=32)
    assert len({row["hash_ids"][1] for row in rows}) == 3
    assert "alice" not in done.path.read_text()


def test_a_log_of_lengths_without_times_is_sent_by_clients(tmp_path):
    (log := tmp_path / "log.csv").write_text("input_tokens,output_tokens\n" + "100,5\n200,7\n")
    done, rows = converted(tmp_path, log)
    assert rows == [{"input_length": 100, "output_length": 5}, {"input_length": 200, "output_length": 7}]
    assert "--concurrency 8" in done.command


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--to", "mooncak"], "Did you mean 'mooncake'"),
        (["--window", "1min"], "--window needs --to mooncake"),
        (["--to", "mooncake", "--start", "9h"], "no request lies in this window"),
    ],
)
def test_bad_flags_write_nothing(cli, tmp_path, flags, cause):
    done = cli("convert", LOG, "-o", tmp_path / "out", *flags)
    assert (done.code, cause in done.err, np.size(list(tmp_path.iterdir()))) == (2, True, 0), done.err
