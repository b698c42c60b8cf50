import copy
import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachecliff import InputError
from cachecliff.probe.measurement import Stored, parse_measurement, read_measurement, write_measurement
from cachecliff.probe.protocol import MAX_FILE_BYTES
from cachecliff.records import decode, encode

# A real CPU campaign and a small run of the test driver, as version 1 wrote them. Never regenerate them.
CPU_SAMPLE = Path(__file__).with_name("measurement-v1-cpu.json")
GPU_SAMPLE = Path(__file__).with_name("measurement-v1-synthetic-gpu.json")
GONE = object()


def changed(sample, path, value):
    document = json.loads(sample.read_text())
    holder = reduce(getitem, path[:-1], document)
    if value is GONE:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value(holder[path[-1]]) if callable(value) else value
    return document


@pytest.mark.parametrize(("sample", "evidence"), [(CPU_SAMPLE, "measured"), (GPU_SAMPLE, "synthetic")])
def test_version_1_still_gives_the_points_that_it_stored(sample, evidence):
    measurement = read_measurement(sample)
    stored = json.loads(sample.read_text())["curves"]
    assert measurement.evidence == evidence
    assert [curve.half_survival_bytes for curve in measurement.curves] == [
        curve["half_survival_bytes"] for curve in stored
    ]
    assert all(curve.half_survival_bytes for curve in measurement.unprotected)


def test_a_released_file_is_written_again_byte_for_byte(tmp_path):
    for sample in (CPU_SAMPLE, GPU_SAMPLE):
        write_measurement(tmp_path / "m.json", encode(decode(Stored, json.loads(sample.read_text()), sample)))
        assert (tmp_path / "m.json").read_bytes() == sample.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_reads_the_same(tmp_path, encoding):
    text = json.dumps(json.loads(CPU_SAMPLE.read_text()), indent=2, sort_keys=True)
    (tmp_path / "m.json").write_text(text, encoding=encoding, newline="\r\n")
    assert read_measurement(tmp_path / "m.json") == read_measurement(CPU_SAMPLE)


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (["format"], "cachecliff.seal", "not a cachecliff measurement"),
        (["version"], 2, "version 2 needs a newer"),
        (["evidence"], "reported", "neither measured nor synthetic"),
        (["seal"], "abc", "seal cannot be"),
        (["device", "name"], GONE, r"device\.name is missing"),
        (["device", "l2_bytes"], None, "not a cache size"),
        (["device", "l2_bytes"], 2**21, r"curves\[0\] is not the unprotected curve"),
        (["protocol", "model"], "Another CPU", "the protocol is for 'Another CPU'"),
        (["curves"], [], "0 entries where the protocol calls for 3"),
        (["curves", 2], GONE, "2 entries where the protocol calls for 3"),
        (["controls", 1], GONE, "controls has 1 entries"),
        (["curves", 1, "cells", 13], GONE, "does not hold the protocol's 14 levels"),
        (["curves", 1, "cells", 3, "chase_ns", 20], GONE, r"cells\[3\]\.chase_ns has 20 repeats"),
        (["curves", 1, "cells", 3, "whole_ns", 0], -1, "not a count"),
        (["curves", 1, "cells", 3, "whole_ns", 0], "12", r"whole_ns\[0\] cannot be"),
        (["curves", 1, "references", "miss"], GONE, r"references\.miss is missing"),
        (["curves", 0, "half_survival_bytes"], lambda size: size + 5, "half_survival_bytes is not"),
        (["curves", 0, "half_survival_bytes"], None, "half_survival_bytes is not"),
        (["curves", 0, "half_survival_bytes"], GONE, "half_survival_bytes is missing"),
        (["curves", 0, "interval_bytes", 1], None, "interval_bytes is not"),
        (["curves", 0, "low_confidence"], True, "low_confidence is not False"),
        (
            ["curves", 0, "references", "miss", "chase_ns"],
            lambda ns: [2 * n for n in ns],
            "as its cells give",
        ),
        (["judgements"], [{"question": "writes", "outcome": "same"}], "not those that the readings give"),
        (
            ["curves", 0, "whole_read"],
            {"half_survival_bytes": 1, "interval_bytes": [0, 2], "low_confidence": False},
            "whole_read.half_survival_bytes is not",
        ),
        (["step_times"], {"gpu": "", "torch": "", "cudnn": 9, "rows": []}, "not that of a survival protocol"),
        (["inconclusive"], "I did not like it", "inconclusive disagrees with the cells"),
    ],
)
def test_refuses(tmp_path, path, value, said):
    write_measurement(tmp_path / "m.json", changed(CPU_SAMPLE, path, value))
    with pytest.raises(InputError, match=rf"m\.json: .*{said}"):
        read_measurement(tmp_path / "m.json")


@pytest.mark.parametrize(
    ("path", "value", "said"),
    [
        (["evidence"], "measured", "the test driver answered"),
        (["device", "compute_capability"], GONE, "compute_capability is missing"),
        (["curves", 0, "cells", 0, "latency_counts", 0], [1, 2], "not 96 counts"),
        (["curves", 0, "cells", 0, "latency_counts", 0], [0] * 96, "not 96 counts"),
        (["curves", 1], GONE, "1 entries where the protocol calls for 2"),
    ],
)
def test_refuses_gpu_file(path, value, said):
    with pytest.raises(InputError, match=said):
        parse_measurement(changed(GPU_SAMPLE, path, value))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CPU_SAMPLE.read_bytes()[:9000], "cut off"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"load": NaN}', "NaN is not a number"),
        (b"[1]", "not a cachecliff measurement"),
    ],
    ids=["cut-off", "empty", "nested", "nan", "list"],
)
def test_refuses_what_is_not_a_whole_file(tmp_path, content, said):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(InputError, match=said):
        read_measurement(tmp_path / "m.json")


def test_refuses_an_oversized_file(tmp_path):
    with (tmp_path / "m.json").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than 32 MiB"):
        read_measurement(tmp_path / "m.json")


GPU_DOCUMENT = json.loads(GPU_SAMPLE.read_text())


@settings(max_examples=150)
@given(st.data(), st.sampled_from([None, True, -1, 0, 1.5, 10**30, "", "x", [], [[]], {}]))
def test_any_one_wrong_value_is_refused_or_leaves_the_result_alone(data, value):
    document = holder = copy.deepcopy(GPU_DOCUMENT)
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3))):
            break
        holder = holder[key]
    holder[key] = value
    try:
        curves = parse_measurement(document).curves
    except InputError:
        return
    assert [c.half_survival_bytes for c in curves] == [
        c["half_survival_bytes"] for c in GPU_DOCUMENT["curves"]
    ]
