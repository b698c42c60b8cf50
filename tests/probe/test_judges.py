"""Each rule on a simulated set-associative cache, through the real host code. All of it is synthetic."""

import copy
import csv
import re
from itertools import product

import pytest

from cachecliff import InputError
from cachecliff.probe.advice import advice
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import parse_measurement
from cachecliff.report.residency import experiment_figures
from probe.simulated import simulated_measurement

pytestmark = pytest.mark.slow
CACHES = [" ".join(words) for words in product(("one-partition", "two-partitions"), ("lru", "random"))]
PROTECTIONS = {
    f"{cache} {how}": outcome
    for cache in CACHES
    for how, outcome in (("reserved", "way-partition"), ("quota", "global-quota"))
}
NOISY = {f"{how} noise={level}": how for how in ("reserved", "quota") for level in (15, 900)}


def outcomes(document):
    measurement = parse_measurement(document)
    assert measurement.evidence == "synthetic"
    return [one.outcome for one in measurement.judgements]


def said(document):
    return " ".join(advice(parse_measurement(document)))


@pytest.fixture(scope="module")
def conflicts(on_cache):
    protocol = {
        "kind": "set-conflict",
        "repeats": 5,
        "tries": 3,
        "set_asides": [0.125, 0.5],
        "time_limit_s": 86_400,
    }
    return on_cache(protocol, 2**19, [*PROTECTIONS, *NOISY, "unprotecting"])


@pytest.mark.parametrize(("cache", "truth"), PROTECTIONS.items())
def test_set_conflict_and_both_second_opinions_find_the_mechanism(conflicts, cache, truth):
    assert outcomes(conflicts[cache]) == [truth] * 3
    found = parse_measurement(conflicts[cache]).set_conflict
    assert (found.ways, found.caps) == (8, (7, 7) if "quota" in cache else (1, 4))
    assert ("keep protected data contiguous" in said(conflicts[cache])) == (truth == "way-partition")


def test_a_scattered_blob_loses_what_a_poisson_count_predicts(conflicts):
    kept = [
        row.kept for row in parse_measurement(conflicts["two-partitions lru reserved"]).set_conflict.scatter
    ]
    # With one way, E[min(X, 1)] ÷ E[X] is 0.79 for a mean of a half and 0.63 for a mean of one.
    assert kept == pytest.approx([1, 0.79, 1, 0.63], abs=0.03)


@pytest.mark.parametrize(("cache", "how"), NOISY.items())
def test_noise_never_gives_the_wrong_mechanism(conflicts, cache, how):
    sealed, *second = outcomes(conflicts[cache])
    assert sealed == "inconclusive"
    assert set(second) <= {"inconclusive", "global-quota" if how == "quota" else "way-partition"}
    assert "of 5 cache sets were found" in conflicts[cache]["inconclusive"]
    assert said(conflicts[cache]).startswith("No advice")


def test_a_window_that_protects_nothing_is_neither_mechanism(conflicts):
    assert outcomes(conflicts["unprotecting"])[:2] == ["inconclusive"] * 2


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (
            lambda file: file["judgements"][0].update(outcome="global-quota"),
            "not those that the readings give",
        ),
        (lambda file: file["set_conflict"]["sets"].pop(), "inconclusive disagrees"),
        (lambda file: file["set_conflict"]["sets"][0]["marked"][1].pop(), "set-asides and tries"),
        (lambda file: file["set_conflict"]["sets"][0].update(unmarked=[]), "set-asides and tries"),
        (lambda file: file.pop("set_conflict"), "inconclusive disagrees"),
    ],
)
def test_an_edited_set_conflict_file_is_refused(conflicts, edit, fault):
    edit(document := copy.deepcopy(conflicts["one-partition lru reserved"]))
    with pytest.raises(InputError, match=fault):
        parse_measurement(document)


@pytest.fixture(scope="module")
def polluters(on_cache):
    grid = {"blobs": [0.25], "levels": [0, 0.25, 0.35, 0.45, 0.6, 0.75, 1.1], "repeats": 5}
    return on_cache({"kind": "pollution", **grid}, 2**21, [*CACHES, "deaf", "noise=700"])


def test_the_figures_hold_the_caps_and_each_polluters_point(conflicts, polluters, tmp_path):
    def rows(picture, name):
        picture.write([tmp_path / f"{name}.{kind}" for kind in ("svg", "png", "csv")])
        return list(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))

    made = parse_measurement(conflicts["two-partitions lru reserved"])
    assert [
        float(row["cap_lines"]) for row in rows(experiment_figures.caps(made, made.set_conflict), "caps")
    ] == [1, 4]
    made = parse_measurement(polluters["two-partitions lru"])
    assert [row["arm"] for row in rows(experiment_figures.polluters(made), "arms")] == list(
        made.protocol.arms
    )


@pytest.mark.parametrize("cache", CACHES)
def test_writes_shared_reads_and_evict_first_against_plain_reads(polluters, cache):
    # With two partitions, half of plain reads leave a copy, all shared reads do, and no write does.
    truths = ["gentler", "harsher"] if "two" in cache else ["same", "same"]
    assert outcomes(polluters[cache]) == [*truths, "gentler"]
    assert "evict-first to keep the activations" in said(polluters[cache])


def test_an_ignored_hint_is_found_out_and_noise_decides_nothing(polluters):
    assert outcomes(polluters["deaf"]) == ["same"] * 3
    assert "the hint does not help" in said(polluters["deaf"])
    assert outcomes(polluters["noise=700"]) == ["inconclusive"] * 3


@pytest.mark.parametrize(("factor", "truth"), [(1, "same"), (1.4, "gentler"), (0.6, "harsher")])
def test_rising_noise_turns_a_pollution_verdict_to_inconclusive_and_to_nothing_else(factor, truth):
    protocol, seen = parse_protocol({"kind": "pollution", "device": "cpu", "blobs": [0.5]}), set()
    for seed, noise in enumerate((0.02, 0.12, 0.16, 0.3)):
        made = simulated_measurement(
            protocol, "Some CPU", [0.7], noise=noise, seed=seed, arms={"writes": factor}
        )
        seen.add(made["judgements"][0]["outcome"])
    assert seen == {truth, "inconclusive"}


def test_advice_says_whether_a_set_aside_helps(on_cache):
    protocol = {"device": "cuda", "blobs": [0.25], "levels": [0, 0.3, 0.6, 0.8, 2], "repeats": 5}
    found = on_cache(protocol, 2**21, ["reserved", "two-partitions random quota", "unprotecting"])
    assert re.search(r"Half of a 512 KiB blob outlives 1\.[23] MiB to 1\.[4-6] MiB", said(found["reserved"]))
    for cache in ("reserved", "two-partitions random quota"):
        assert "helps. After 4 MiB it still keeps 100% of 512 KiB." in said(found[cache])
    assert "keeps no more than the plain L2" in said(found["unprotecting"])
