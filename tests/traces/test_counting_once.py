"""Cached tokens, repeated rows, copied files and ids that only look alike."""

import gzip

import pytest

from cachecliff import InputError
from cachecliff.traces import read_trace
from traces.logs import CHAT, as_csv, blocks_of, jsonl, notes_of, row, write


@pytest.mark.parametrize(
    ("usages", "lengths"),
    [
        ([{"input_tokens": 900, "input_tokens_details": {"cached_tokens": 100}}], [900]),
        ([{"prompt_tokens": 900, "prompt_tokens_details": {"cached_tokens": 100}}], [900]),
        ([{"inputTokens": 900, "cacheReadInputTokens": 100}], [1000]),
        # The row's total overrules its names.
        (
            [{"input_tokens": 900, "cache_read_input_tokens": 100, "output_tokens": 5, "total_tokens": 905}],
            [900],
        ),
        ([{"input": 900, "cacheRead": 100, "output": 5, "totalTokens": 1005}], [1000]),
        # One row that cannot hold its cached tokens settles the others, whatever their totals say.
        ([{"prompt_tokens": n, "cache_read_tokens": 100, "total_tokens": n} for n in (900, 4)], [1000, 104]),
        ([{"prompt_tokens": 104, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 50}], [154]),
    ],
)
def test_cached_tokens_count_once(read, usages, lengths):
    trace = read([{"session_id": "s", "usage": usage} for usage in usages])
    assert trace.prompt_tokens.tolist() == lengths
    assert "nothing in the log settles it" not in notes_of(trace)


TURNS = [("a", 900, 11), ("b", 500, 7), ("a", 1200, 30), ("b", 800, 2), ("a", 1500, 9), ("b", 950, 40)]


@pytest.mark.parametrize(
    "rows",
    [
        [*TURNS, ("Total", 5850, 99)],
        [("", 5850, 99), *TURNS],
        [*TURNS[:5], ("a", 3600, 50), TURNS[5], ("b", 2250, 49), ("all", 5850, 99)],
    ],
    ids=["below", "above", "of each conversation too"],
)
def test_a_row_of_totals_is_no_request(read, rows):
    trace = read(
        as_csv([dict(zip(("session", "input_tokens", "output_tokens"), one, strict=True)) for one in rows])
    )
    assert trace.prompt_tokens.tolist() == [prompt for _, prompt, _ in TURNS]
    assert trace.left_out == (("summary row", len(rows) - 6),) and "as totals" in " ".join(trace.warnings)


@pytest.mark.parametrize("label", ["Total", "", "2025-03-01 10:00:09"])
def test_a_row_of_totals_needs_no_time(read, label):
    rows = [f"2025-03-01 10:00:0{n},{','.join(map(str, turn))}\n" for n, turn in enumerate(TURNS)]
    trace = read("".join(["timestamp,session,input_tokens,output_tokens\n", *rows, f"{label},,5850,99\n"]))
    assert ((trace.times_ns - trace.times_ns[0]) // 10**9).tolist() == list(range(6))


def test_a_total_of_prompts_alone_is_told_only_among_many_rows(read):
    prompts = list(range(100, 800, 100))
    assert (
        read([{"session": "s", "input_tokens": n} for n in [*prompts, 2800]]).prompt_tokens.tolist()
        == prompts
    )
    assert read([{"session": "s", "input_tokens": n} for n in (100, 200, 300, 600)]).requests == 4


def test_a_prompt_that_is_the_sum_of_the_others_by_chance_is_kept(read):
    assert (
        read([{"session": "s", "input_tokens": n, "output_tokens": 5} for n in (100, 200, 300, 600)]).requests
        == 4
    )


def test_the_few_fresh_tokens_of_a_cached_prompt_make_no_total(read):
    usages = [
        {"input_tokens": n, "cache_read_input_tokens": cached, "output_tokens": n}
        for n, cached in ((3, 900), (1, 1000), (1, 1100), (1, 1200))
    ]
    assert read([{"session": "s", "usage": usage} for usage in usages]).requests == 4


def test_an_unsettled_convention_is_pointed_out_with_a_way_to_settle_it(read):
    log, named = "session,fresh,hit\ns,900,100\ns,950,\n", {"input": "fresh", "cache_read": "hit"}
    assert "--column input=INPUT+READ+WRITE" in read(log, columns=named).warnings[0]
    assert read(log, columns=named | {"input": "fresh+hit"}).prompt_tokens.tolist() == [1000, 950]


@pytest.mark.parametrize("role", ["cache_read", "model", "salt", "output"])
def test_a_named_column_that_is_not_there_is_refused(read, role):
    with pytest.raises(InputError, match=f"no column 'usage.typo' to use as {role}"):
        read([{"session": "s", "usage": {"input_tokens": 9}}], columns={role: "usage.typo"})


def test_a_named_prompt_wins_over_a_usual_one(read):
    assert read([row([1, 2]) | {"mine": [5] * 32}], columns={"tokens": "mine"}).format == "tokens"


def test_a_request_id_that_is_used_again_for_another_request_merges_nothing(read):
    first = [row([1, 2], request_id="0"), row([1, 2], 1, request_id="0"), row([1, 3], 2, request_id="0")]
    trace = read(first, [row([1, 2], 3, request_id="0")])
    assert blocks_of(trace) == [[0, 1], [0, 2], [0, 1]]
    assert read(first, columns={"request": ""}).requests == 3


def test_rows_of_another_kind_or_that_failed_are_skipped_but_a_broken_one_is_not(read):
    call = {"event": "call", "session": "s", "prompt_tokens": 32}
    log = [{"event": "start"}, call, {"event": "call", "status": 500}, call]
    assert read(log).requests == 2
    with pytest.raises(InputError, match="line 5: prompt_tokens is missing"):
        read([*log, {"event": "call", "status": 200}])


def test_a_sub_agent_or_a_file_can_be_a_conversation(read):
    log = [{"session": "s", "agent_id": agent, "in": 16} for agent in (None, "a", None, "a")]
    assert blocks_of(read(log)) == [[0], [1], [0], [1]]
    assert blocks_of(read(*["in\n16\n16\n"] * 2, columns={"conversation": "file"})) == [[0], [0], [1], [1]]


ROWS = [row([1, 2]), row([1, 2, 3], 5)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a (1).jsonl", jsonl(ROWS)),
        ("old/b.gz", gzip.compress(jsonl(ROWS).encode())),
        ("a.csv", as_csv(ROWS)),
    ],
    ids=["copied", "compressed", "converted"],
)
def test_a_copy_in_a_folder_is_not_read(tmp_path, name, content):
    write(tmp_path / "a.jsonl", ROWS)
    write(tmp_path / name, content)
    assert read_trace(tmp_path).requests == 2


def test_an_older_copy_is_refused_but_a_rotated_file_is_read(tmp_path):
    write(tmp_path / "a.jsonl", ROWS)
    write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl([row([1, 2], -9)]).encode()))
    assert read_trace(tmp_path).requests == 3
    write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(ROWS[:1]).encode()))
    with pytest.raises(InputError, match=r"a\.jsonl\.gz: starts as .*a\.jsonl does"):
        read_trace(tmp_path)


def test_parts_of_one_trace_share_ids_and_separately_numbered_traces_do_not(read):
    lines = CHAT.read_text().splitlines(keepends=True)
    whole, head = read_trace(CHAT), "".join(lines[:200])
    assert read(head, "".join(lines[200:])).block_count == whole.block_count
    assert read(head, "".join(lines)).block_count == read(head).block_count + whole.block_count
    parts = [[row([0, 1], chat, chat_id=chat, parent_chat_id=chat - 1)] for chat in (0, 1)]
    assert blocks_of(read(*parts)) == [[0, 1], [0, 1]]
    assert blocks_of(read(*parts, ids="separate")) == [[0, 1], [2, 3]]


def test_turns_share_only_what_comes_before_a_reply(read):
    def sessions(output):
        turns = [([1, 2], {"timestamp": 0}), ([3, 4], {"timestamp": None, "delay": 1500})]
        return [
            row(ids, session_id=name, output_length=output) | more for name in "ab" for ids, more in turns
        ]

    assert blocks_of(read(sessions(0), ids="turn"))[2:] == [[0, 1, 2, 3]] * 2
    trace = read(sessions(16), ids="turn")
    assert blocks_of(trace)[2:] == [[0, 1, 2, 3, 4], [0, 1, 5, 6, 7]]
    assert (trace.times_s.tolist(), trace.think_s[2]) == ([0, 0, 1.5, 1.5], 1.5)


def test_rows_that_may_be_turns_are_questioned(read):
    assert "--ids turn" in read([row(ids, session_id="s") for ids in ([1, 2], [3, 4])]).warnings[0]
    lengths = [{"session_id": "s", "input_length": 100, "output_length": 10, "delay": 5}] * 3
    with pytest.raises(InputError, match="do not grow"):
        read(lengths)
    assert read(lengths, ids="turn").prompt_tokens.tolist() == [100, 210, 320]


def test_a_meaning_of_ids_that_a_format_lacks_is_refused(read):
    with pytest.raises(InputError, match="--ids start has no meaning for a log in the lengths format"):
        read("session,in\ns,16\n", ids="start")


def test_a_bare_id_names_a_request_only_if_a_provider_made_it(read):
    for name, requests in (("chatcmpl-1", 1), ("7", 2)):
        assert read([{"id": name, "session": "s", "in": 16}] * 2).requests == requests


def test_responses_are_chained_into_conversations_in_any_order(read):
    links = [("r3", "r2"), ("r9", None), ("r2", "r1"), ("r1", None)]
    log = [{"id": own, "previous_response_id": up, "usage": {"input_tokens": 16}} for own, up in links]
    assert blocks_of(read(log)) == [[0], [1], [0], [0]]


def test_a_row_that_is_no_sidechain_is_the_main_agents(read):
    log = [{"session": "s", "isSidechain": aside, "in": 16} for aside in (None, False, True)]
    assert blocks_of(read(log)) == [[0], [0], [1]]


def test_ids_without_lengths_need_their_block_size(read):
    log = [{"lookup_id": "a", "chunk_hashes": ["0x1", "0x2"]}]
    with pytest.raises(InputError, match=r"no prompt length.*--block-tokens"):
        read(log)
    trace = read(log, block_tokens=256)
    assert (trace.prompt_tokens.tolist(), trace.evidence) == ([512], "reconstructed")
