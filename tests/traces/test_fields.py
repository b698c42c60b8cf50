"""Fields where logs really keep them: under other names, nested, split in two, or beside a look-alike."""

import json

import pytest

from cachecliff import InputError
from traces.logs import blocks_of, content_of, row

HOURS = ("12:00:00", "09:00:00", "10:30:00")
UNIX_S = (1_710_504_000, 1_710_493_200, 1_710_498_600)
TOKENS = (48, 16, 32)


def turns(fields):
    return [
        {"session_id": "a", "prompt_tokens": tokens} | fields(hour, unix_s)
        for tokens, hour, unix_s in zip(TOKENS, HOURS, UNIX_S, strict=True)
    ]


@pytest.mark.parametrize(
    "fields",
    [
        lambda hour, _: {"Timestamp (UTC)": f"2024-03-15 {hour}"},
        lambda hour, _: {"Zeit": f"15.03.2024 {hour}", "release": "2023-01-01"},
        lambda hour, _: {"date": "2024-03-15", "logged": f"2024-03-15T{hour}Z"},
        lambda hour, _: {"date": "2024-03-15", "time": hour},
        lambda hour, _: {"Day": "15/03/2024", "Hour": hour},
        lambda _, unix_s: {"meta": {"timestamp": unix_s, "system": "crm"}},
        lambda _, unix_s: {"receivedAt": unix_s * 1000, "user": unix_s, "prefill_time_ns": 5 * 10**9},
        lambda _, unix_s: {"timestamp": unix_s, "time": 0.3, "exported": "2024-04-01T00:00:00"},
    ],
)
def test_the_clock_is_found_by_its_values(read, fields):
    trace = read(turns(fields))
    assert trace.prompt_tokens.tolist() == sorted(TOKENS)
    assert trace.times_ns.tolist() == [unix_s * 10**9 for unix_s in sorted(UNIX_S)]


@pytest.mark.parametrize(
    ("fields", "rivals"),
    [
        (lambda hour, _: {"created_at": f"2024-03-15T{hour}", "time": 2.5}, "time or in created_at"),
        (lambda _, unix_s: {"start_time": unix_s, "time_ms": 340}, "time_ms or in start_time"),
        (lambda _, unix_s: {"began_at": unix_s, "ended_at": unix_s + 9}, "began_at or in ended_at"),
    ],
)
def test_two_possible_clocks_are_never_guessed_between(read, fields, rivals):
    with pytest.raises(InputError, match=f"may be in {rivals}. Say which"):
        read(turns(fields))
    assert read(turns(fields), columns={"time": rivals.split()[-1]}).prompt_tokens.tolist() == sorted(TOKENS)
    assert read(turns(fields), columns={"time": ""}).prompt_tokens.tolist() == list(TOKENS)


def test_an_endless_time_is_bad_input(read):
    with pytest.raises(InputError, match="at most 19 digits"):
        read(turns(lambda *_: {"time": 10**400}))


def test_a_spreadsheets_day_numbers_under_an_unusual_name(read):
    log = turns(lambda _, unix_s: {"Timestamp (UTC)": 25_569 + unix_s / 86_400})
    with pytest.raises(InputError, match="may be a spreadsheet's date"):
        read(log)
    assert read(log, time_unit="days").prompt_tokens.tolist() == sorted(TOKENS)


@pytest.mark.parametrize(
    "spelling",
    ["{{{}}}", "({})", "tensor([{}])", "tensor([{}], device='cuda:0')", "array([{}], dtype=int32)", "{}"],
)
@pytest.mark.parametrize("name", ["hash_ids", "input_ids"])
def test_a_list_in_a_cell(read, spelling, name):
    def log(spelling):
        cells = [spelling.format(ids) for ids in ("1, 2", "1, 2, 3", "1, np.int64(2), 3, 4")]
        return f"input_length;{name}\n" + "".join(f"{n};{cell}\n" for n, cell in enumerate(cells, 2))

    assert blocks_of(read(log(spelling), block_tokens=1)) == [[0, 1], [0, 1, 2], [0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *(("input_ids", cell) for cell in ("None", "[REDACTED]", "", "[1 2 ... 9]", "[1 2", "[[1] [2]]")),
        *(("hash_ids", cell) for cell in ("NULL", "{1 2", "[1 2 …]")),
    ],
)
def test_a_cell_that_is_no_list_of_ids_is_refused(read, name, cell):
    with pytest.raises(InputError, match=f"line 3: {name} is .* but must be a whole list of ids"):
        read(f"input_length,{name}\n1,[1]\n1,{cell}\n", block_tokens=1)


def test_padding_is_no_part_of_a_prompt(read):
    padded = [{"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1]}]
    padded += [{"input_ids": [5, 6, 7, 8], "attention_mask": [1, 1, 1, 1]}]
    assert blocks_of(read(padded, block_tokens=2)) == [[0], [0, 1]]
    with pytest.raises(InputError, match="as long as the token ids"):
        read([{"input_ids": [5, 6], "attention_mask": [1]}])


def test_a_prompt_may_be_token_ids(read):
    assert blocks_of(read([{"prompt": [5, 6]}, {"prompt": [5, 6, 7, 8]}], block_tokens=2)) == [[0], [0, 1]]


def test_anthropics_cached_tokens_are_part_of_the_prompt(read):
    cached = {"cache_read_input_tokens": 32, "cache_creation_input_tokens": 16}

    def tokens(name, **options):
        return read([{"session_id": 1, "usage": {name: 50} | cached}], **options).prompt_tokens.tolist()

    assert tokens("input_tokens") == [98]
    assert tokens("prompt_tokens") == [50]
    assert tokens("input_tokens", columns={"cache_read": "", "cache_write": ""}) == [50]


def test_fields_beside_a_named_prompt_are_read(read):
    rows = [{"model": model, "ids": [1, 2]} for model in "aba"]
    flattened = "call.model;call.ids\n" + "".join(f"{each['model']};[1, 2]\n" for each in rows)
    for log in ([{"call": each} for each in rows], flattened):
        assert blocks_of(read(log, columns={"tokens": "call.ids"}, block_tokens=2)) == [[0], [1], [0]]


@pytest.mark.parametrize("indent", [None, 1])
def test_one_object_may_hold_all_the_requests(read, indent):
    rows = [row([1, 2]), row([1, 3], time=5)]
    assert content_of(read(json.dumps({"count": 2, "data": rows}, indent=indent))) == content_of(read(rows))
