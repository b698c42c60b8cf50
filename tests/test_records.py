from dataclasses import dataclass, field
from typing import Literal

import pytest

from cachecliff.evidence import Evidence
from cachecliff.records import Digest, Document, RecordError, always, decode, encode


@dataclass(frozen=True)
class Point:
    size: float
    kind: Literal["a", "b"] = always("a")
    note: str | None = None


@dataclass(frozen=True)
class Sheet(Document):
    KIND = "sheet"
    UPGRADES = (lambda old: {"points" if key == "rows" else key: value for key, value in old.items()},)

    points: tuple[Point, ...]
    evidence: Evidence
    digests: dict[str, Digest] = field(default_factory=dict)


STORED = {
    "format": "cachecliff.sheet",
    "version": 2,
    "points": [{"size": 3, "kind": "a"}, {"size": 0.5, "kind": "b", "note": "x"}],
    "evidence": "measured",
}


def test_a_record_encodes_to_what_it_was_read_from_so_a_field_at_its_default_adds_no_bytes():
    sheet = decode(Sheet, STORED, "f")
    assert sheet == Sheet((Point(3), Point(0.5, "b", "x")), Evidence.MEASURED)
    assert repr(encode(sheet)) == repr(STORED)


def test_an_earlier_version_is_upgraded():
    old = {"format": "cachecliff.sheet", "version": 1, "rows": STORED["points"], "evidence": "measured"}
    assert decode(Sheet, old, "f") == decode(Sheet, STORED, "f")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "needs a newer cachecliff"),
        ({"version": "1"}, "version '1' is no whole number"),
        ({"format": "cachecliff.seal"}, "not a cachecliff sheet"),
        ({"points": [{}]}, r"points\[0\].size is missing"),
        ({"points": [{"size": True}]}, r"points\[0\].size cannot be True"),
        ({"points": [{"size": 1, "kind": "c"}]}, "kind cannot be 'c'"),
        ({"points": [{"size": 1, "note": 2}]}, "note cannot be 2"),
        ({"points": None}, "points cannot be None"),
        ({"evidence": "heard"}, "evidence cannot be 'heard'"),
        ({"digests": {"a": "ff"}}, "digests.a cannot be 'ff'"),
        ({"other": 1}, "other is not known"),
    ],
)
def test_a_wrong_shape_is_refused_with_its_place(change, message):
    with pytest.raises(RecordError, match=message):
        decode(Sheet, STORED | change, "f")
