"""The talk's figures beside ours, and the tier findings in plain words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cachecliff.evidence import Claim, Evidence, Status, status_of
from cachecliff.files import json_bytes, read_json, six_digits
from cachecliff.records import document
from cachecliff.runner.sources import how_to_supply, read_pins

Json = dict[str, Any]
_VALIDATION = "tiers/validation.json"
_FITTED = "The working set is fitted to slide 12's TTFT."


def _against(
    key: str,
    title: str,
    unit: str,
    published: float | str,
    ours: float | str | None,
    note: str = "",
    tolerance: float = 0.0,
) -> Claim:
    evidence = Evidence.RECONSTRUCTED
    status = Status.DIFFERS if ours is None else status_of(published, ours, evidence, tolerance)
    return Claim(f"tiers.{key}", title, unit, published, ours, evidence, status, _VALIDATION, note)


def _ours(
    key: str,
    title: str,
    unit: str,
    value: float | None,
    evidence: str,
    source: str = _VALIDATION,
    note: str = "",
) -> Claim:
    """A figure that the talk does not give, so there is nothing to match. All rest on reported times."""
    value = None if value is None else six_digits(value)
    status = Status.NOT_RUN if value is None else Status.ARITHMETIC_ONLY
    return Claim(f"tiers.{key}", title, unit, None, value, Evidence(evidence), status, source, note)


def _slide_11(slide: Json) -> Iterator[Claim]:
    margin = slide["micron_error"]
    for bar in slide["bars"]:
        yield _against(
            f"slide11.ttft.{bar['setting']:g}",
            f"Slide 11: TTFT at reuse {bar['setting']:g}",
            "s",
            bar["reported_ttft_s"],
            bar["ttft_s"],
            f"Modelled. Judged by the {margin:.1%} error of Micron's own model.",
            margin * bar["reported_ttft_s"],
        )
    title = "Slide 11: mean error of {} model on the first four points"
    yield _ours("slide11.micron_error", title.format("Micron's"), "%", 100 * margin, Evidence.REPORTED)
    note = "No constant is fitted to them, but the reading of the batch was chosen with them in view."
    yield _ours(
        "slide11.error", title.format("our"), "%", 100 * slide["error"], Evidence.RECONSTRUCTED, note=note
    )


def _shapes(talk: Json, said: Json) -> Iterator[Claim]:
    shape = talk["slide_12"]["shape"]
    yield _against("slide12.shape", "Slide 12: TTFT against capacity", "", "falls, then flat", shape, _FITTED)
    one_threshold = "The slide's reuse and TTFT level off at different sizes. In the model they cannot."
    for slide, key, title, unit, note in (
        (12, "ttft_flat_from_gb", "TTFT is flat from", "GB", _FITTED),
        (12, "reuse_flat_from_gb", "reuse is flat from", "GB", one_threshold),
        (13, "reuse_holds_to", "reuse holds to", "requests", _FITTED),
        (13, "reuse_dips_at", "reuse dips at", "requests", _FITTED),
        (13, "reuse_collapses_at", "reuse collapses at", "requests", _FITTED),
        (13, "ttft_climbs_from", "TTFT climbs from", "requests", "Where it passes one second."),
    ):
        published, ours = (figures[f"slide_{slide}"][key] for figures in (said, talk))
        yield _against(f"slide{slide}.{key}", f"Slide {slide}: {title}", unit, published, ours, note)
    note = "The talk's stated rate, beside the most that the model sustains at full reuse."
    rate = said["requests_per_s"]
    ours = min(rate, talk["max_requests_per_s"])
    yield _against("rate", "Sustained rate", "requests/s", rate, ours, note, 0.05)


def _error_claims(fitted: Json) -> Iterator[Claim]:
    for key, title in (
        ("held_out_error", "Mean TTFT error, leaving out one set-up at a time"),
        ("check_error", "Mean TTFT error on further points that no fit used"),
    ):
        note = "The model's form was chosen with these points in view."
        yield _ours(key, title, "%", fitted[key] and 100 * fitted[key], Evidence.REPORTED, note=note)


def _scenario_claims(result: Json) -> Iterator[Claim]:
    """Only a real log supports a claim. An assumed workload is an illustration."""
    name, sizing = result["id"], result["sizing"]
    if sizing and (not sizing["log"] or sizing["tiers"][1]["smallest_bytes"] is None):
        return
    if sizing and sizing["time_evidence"] == Evidence.SYNTHETIC:
        return
    smallest = sizing and sizing["tiers"][1]["smallest_bytes"]
    yield _ours(
        f"{name}.smallest_tier",
        f"{name}: the smallest first tier that meets the target",
        "GB",
        smallest and smallest / 1e9,
        sizing["time_evidence"] if sizing else Evidence.REPORTED,
        f"tiers/scenarios/{name}.json",
        "Ours alone: the talk has no way to size from a log.",
    )


def _findings(checked: Json, results: list[Json]) -> Iterator[Json]:
    fitted, slide = checked["calibration"], checked["talk"]["slide_11"]
    held_out = (
        ""
        if fitted["held_out_error"] is None
        else f"{fitted['held_out_error']:.1%} on set-ups left out, and "
    )
    text = (
        f"The TTFT model's mean error is {held_out}{fitted['check_error']:.1%} on {fitted['check_points']} "
        "further published points. Its form was chosen with them in view."
    )
    yield {"text": text, "evidence": Evidence.REPORTED}
    text = (
        f"On the talk's slide 11 it is off by {slide['error']:.1%}, against {slide['micron_error']:.1%} for "
        "Micron's model, with no constant fitted to the slide. The reading of its batch is ours, "
        "so this is no blind test."
    )
    yield {"text": text, "evidence": Evidence.RECONSTRUCTED}
    for sizing in (result["sizing"] for result in results):
        if sizing and sizing["log"]:
            text = f"For {sizing['name']}, served by {sizing['server']}: {sizing['recommendation']}"
            yield {"text": text, "evidence": sizing["time_evidence"]}


def summarise(*, validation: Path, sizings: list[Path], pins: list[Path], summary: Path) -> None:
    """`pins` is the list of sources, if a scenario names one."""
    checked, results = read_json(validation), [read_json(path) for path in sizings]
    claims = [
        *_slide_11(checked["talk"]["slide_11"]),
        *_shapes(checked["talk"], checked["reported"]),
        *_error_claims(checked["calibration"]),
        *(claim for result in results for claim in _scenario_claims(result)),
    ]
    not_run = [
        f"The {one['id']} sizing was not run. "
        f"{how_to_supply(one['source'], read_pins(pins[0])[one['source']])}"
        for one in results
        if not one["sizing"]
    ]
    findings, scenarios = list(_findings(checked, results)), [result["id"] for result in results]
    summary.write_bytes(
        json_bytes(
            document("summary", findings=findings, not_run=not_run, claims=claims, scenarios=scenarios)
        )
    )
