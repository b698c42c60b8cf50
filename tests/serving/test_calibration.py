"""The latency model against published times."""

import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from cachecliff.documents import read_yaml
from cachecliff.hardware.calibration import Constants, read_calibration, shipped_calibration
from cachecliff.planning.talk import Slides, check_talk, shape_of
from cachecliff.serving.fit import checked_on, fit_calibration, mean_error, read_points
from cachecliff.serving.scenario import load_scenario
from cachecliff.serving.server import build_server

RESOURCES = Path(__file__).parents[2] / "resources"


@pytest.fixture(scope="module")
def points():
    return read_points(RESOURCES / "ttft-measurements.csv")


@pytest.fixture(scope="module")
def talk():
    slides = Slides.parse(read_yaml(RESOURCES / "reported/tiers.yaml"), "")
    return check_talk(load_scenario(RESOURCES / "scenarios/talk.yaml"), slides)


def test_the_shipped_calibration_is_the_fit_of_the_shipped_points(points):
    further = read_points(RESOURCES / "reported/tiers.further-points.csv")
    fitted, shipped = (
        asdict(checked_on(fit_calibration(points, Constants())[0], further)[0]),
        asdict(shipped_calibration()),
    )
    assert fitted.pop("constants") == pytest.approx(shipped.pop("constants"), abs=1.5e-4)
    assert fitted == pytest.approx(shipped, abs=1.5e-4)
    assert (fitted["points"], fitted["setups"]) == (16, 5)
    assert fitted["held_out_error"] <= 0.10
    assert fitted["check_error"] <= 0.15


def test_a_held_out_prediction_never_sees_its_own_set_up(points):
    slower = replace(points[0], ttft_s=tuple(1.3 * seconds for seconds in points[0].ttft_s))
    before, after = (
        fit_calibration([first, *points[1:]], Constants())[1][0] for first in (points[0], slower)
    )
    assert after.held_out_s == before.held_out_s
    assert after.predicted_s > before.predicted_s


def test_the_fit_recovers_known_constants(points):
    true = Constants(0.55, 0.4, 0.35, 0.8, 0.02, 0.3, 0.05)
    made = [replace(one, ttft_s=tuple(one.predicted_s(true))) for one in points]
    fitted, _ = fit_calibration(made, shipped_calibration().constants)
    assert asdict(fitted.constants) == pytest.approx(asdict(true), rel=0.03)


def test_one_set_up_moves_only_what_it_touches_and_validates_nothing(points):
    start = shipped_calibration().constants
    one = next(series for series in points if series.server.tp == 1)
    fitted, _ = fit_calibration([replace(one, ttft_s=tuple(1.5 * s for s in one.ttft_s))], start)
    assert fitted.constants.gemm_16bit < 0.7 * start.gemm_16bit
    assert (fitted.constants.gemm_fp8, fitted.constants.all_reduce) == (start.gemm_fp8, start.all_reduce)
    assert fitted.held_out_error is None
    assert "no held-out error" in fitted.accuracy


def test_a_version_1_calibration_still_reads():
    assert read_calibration(Path(__file__).with_name("calibration-v1.json")).constants.attention == 0.5597


def test_prefill_flop_match_the_textbook_sum():
    server = build_server("llama-3.1-70b", "h200", 2)
    times, constants = server.prefill(30_000.0), server.constants
    flop = (times.gemm_s * constants.gemm_16bit + times.attention_s * constants.attention) * 2 * 989e12
    assert flop == pytest.approx(5.29e15, rel=0.002)


def test_slide_11(talk):
    assert talk.slide_11.micron_error == pytest.approx(0.205, abs=5e-4)
    assert talk.slide_11.error < talk.slide_11.micron_error
    assert talk.requests_in_hbm == pytest.approx(12, abs=0.5)


def test_slides_12_and_13_match_in_shape(talk):
    assert (talk.slide_12.shape, talk.slide_12.ttft_flat_from_gb) == ("falls, then flat", 600)
    slide = talk.slide_13
    assert (slide.reuse_holds_to, slide.reuse_dips_at, slide.reuse_collapses_at) == (16, 32, 64)
    assert slide.ttft_climbs_from == 16
    assert shape_of([50, 40, 30, 20, 10]) == shape_of([5, 5, 5]) == "no threshold"


def test_the_manuals_errors_are_the_computed_ones(talk):
    shipped, slide = shipped_calibration(), talk.slide_11
    further = checked_on(shipped, read_points(RESOURCES / "reported/tiers.further-points.csv"))[1]
    by_length = [mean_error([row for row in further if row.prompt_tokens == n]) for n in (2048, 128)]
    errors = [shipped.held_out_error, shipped.check_error, *by_length]
    errors += [slide.error, slide.micron_error, slide.last_point_error]
    manual = (RESOURCES.parent / "docs/sizing.md").read_text(encoding="utf-8")
    assert re.findall(r"\| (\d+\.\d%) \|", manual) == [f"{error:.1%}" for error in errors]
