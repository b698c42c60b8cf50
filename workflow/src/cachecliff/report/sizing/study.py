"""The tier study's claims and findings: the talk's figures beside ours, and our error on real servers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cachecliff.calibration.records import Ladder, ServersCheck
from cachecliff.evidence import Claim, Evidence, Finding, Status, status_of
from cachecliff.hardware.calibration import Calibration
from cachecliff.records import Json
from cachecliff.report.claims import own_claim
from cachecliff.report.sizing.stored import MissRate, SizedScenario, TalkCheck, TierValidation
from cachecliff.serving.accuracy import GENERATION_GPUS

_VALIDATION, _SERVERS = "tiers/validation.json", "tiers/servers.json"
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
    evidence = Evidence.MODELLED
    status = Status.DIFFERS if ours is None else status_of(published, ours, evidence, tolerance)
    return Claim(f"tiers.{key}", title, unit, published, ours, evidence, status, _VALIDATION, note)


def _percent(key: str, title: str, share: float | None, note: str, source: str = _VALIDATION) -> Claim:
    return own_claim(f"tiers.{key}", title, "%", share and 100 * share, Evidence.MODELLED, source, note)


def _slide_11(slide: MissRate) -> Iterator[Claim]:
    margin = slide.micron_error
    for bar in slide.bars:
        assert bar.reported_ttft_s is not None
        yield _against(
            f"slide11.ttft.{bar.setting:g}",
            f"Slide 11: TTFT at reuse {bar.setting:g}",
            "s",
            bar.reported_ttft_s,
            bar.ttft_s,
            f"We count it as a match within {margin:.1%}, which is the error of Micron's own model.",
            margin * bar.reported_ttft_s,
        )
    title = "Slide 11: mean error of {} model on the first four points"
    yield replace(
        _percent("slide11.micron_error", title.format("Micron's"), margin, ""), evidence=Evidence.REPORTED
    )
    note = "No constant is fitted to them, but the reading of the batch was chosen with them in view."
    yield _percent("slide11.error", title.format("our"), slide.error, note)


def _shapes(talk: TalkCheck, said: Json) -> Iterator[Claim]:
    shape = talk.slide_12.shape
    yield _against("slide12.shape", "Slide 12: TTFT against capacity", "", "falls, then flat", shape, _FITTED)
    note = f"{_FITTED} Only its shape was fitted, and the times are this far off."
    yield _percent("slide12.error", "Slide 12: mean error of our closed form", talk.slide_12.error, note)
    one_threshold = "The slide's reuse and TTFT level off at different sizes. In the model they cannot."
    for slide, key, title, unit, note in (
        (12, "ttft_flat_from_gb", "TTFT is flat from", "GB", _FITTED),
        (12, "reuse_flat_from_gb", "reuse is flat from", "GB", one_threshold),
        (13, "reuse_holds_to", "reuse holds to", "requests", _FITTED),
        (13, "reuse_dips_at", "reuse dips at", "requests", _FITTED),
        (13, "reuse_collapses_at", "reuse collapses at", "requests", _FITTED),
        (13, "ttft_climbs_from", "TTFT climbs from", "requests", "This is where TTFT passes one second."),
    ):
        published, ours = said[f"slide_{slide}"][key], getattr(getattr(talk, f"slide_{slide}"), key)
        yield _against(f"slide{slide}.{key}", f"Slide {slide}: {title}", unit, published, ours, note)
    note = "The talk states this rate. Ours is the most that the model sustains at full reuse."
    rate = said["requests_per_s"]
    ours = min(rate, talk.max_requests_per_s)
    yield _against("rate", "Sustained rate", "requests/s", rate, ours, note, 0.05)


def _error_claims(fitted: Calibration) -> Iterator[Claim]:
    for key, title in (
        ("held_out_error", "Mean TTFT error of single requests, leaving out one set-up at a time"),
        ("check_error", "Mean TTFT error on further single requests that no fit used"),
    ):
        yield _percent(
            key, title, getattr(fitted, key), "The model's form was chosen with these points in view."
        )


def _scenario_claims(result: SizedScenario) -> Iterator[Claim]:
    """Only a real log supports a claim. An assumed workload is an illustration."""
    name, sizing = result.id, result.sizing
    if sizing and (not sizing["log"] or sizing["tiers"][1]["smallest_bytes"] is None):
        return
    if sizing and sizing["time_evidence"] == Evidence.SYNTHETIC:
        return
    smallest = sizing["tiers"][1]["smallest_bytes"] if sizing else None
    yield own_claim(
        f"tiers.{name}.smallest_tier",
        f"{name}: the smallest first tier that meets the target",
        "GB",
        smallest and smallest / 1e9,
        sizing["time_evidence"] if sizing else Evidence.MODELLED,
        f"tiers/scenarios/{name}.json",
        "The talk has no way to size from a log, so there is no figure to match.",
    )


def _load_claims(servers: ServersCheck) -> Iterator[Claim]:
    every_row = {one.gpus: one for one in servers.every_row}
    for scored in (one for one in servers.kept if one.gpus in GENERATION_GPUS):
        whole, gpus = every_row[scored.gpus], GENERATION_GPUS[scored.gpus]
        doubtful = whole.runs - scored.runs
        for name in ("ttft", "tpot"):
            key = f"load.{scored.gpus}.{name}_error"
            title = f"Mean {name.upper()} error under load, for vLLM on {gpus}"
            note = f"Each of {scored.runs} runs is predicted by a fit that left out its set-up."
            yield _percent(key, title, vars(scored)[name], note, _SERVERS)
            title = f"The same {name.upper()} error with the doubtful rows, on {gpus}"
            note = f"The {doubtful} further rows repeat others, or contradict themselves or their sweep."
            yield _percent(f"{key}_all_rows", title, vars(whole)[name], note, _SERVERS)
    note = (
        f"The errors under load come from a long fit whose predictions are stored. {servers.resimulated} of them "
        "were simulated again here, and this is the largest change."
    )
    yield _percent("load.drift", "Drift of the stored predictions under load", servers.drift, note, _SERVERS)


def _coverage_claims(servers: ServersCheck) -> Iterator[Claim]:
    for one in servers.coverage:
        note = f"Of {one.count:,} published figures, each predicted by a fit that left out its set-up."
        if one.runs == "All":
            title = f"Left-out runs whose mean {one.figure.upper()} is inside the range"
            yield _percent(f"range.{one.figure}_inside", title, one.inside, note, _SERVERS)
        elif one.figure == "gain":
            key = f"gain.{'small' if 'under' in one.runs else 'large'}_error"
            title = f"{one.runs} in throughput from a tier: mean miss"
            yield replace(_percent(key, title, one.error, note, _SERVERS), unit="points")


def _ladder_claim(ladder: Ladder) -> Claim:
    measured, simulated = (
        rate or "never" for rate in (ladder.measured_saturates_at, ladder.simulated_saturates_at)
    )
    return Claim(
        f"tiers.ladder.{ladder.source}.{ladder.arm}",
        f"The rate at which the {ladder.source} ladder saturates ({ladder.arm})",
        "requests/s",
        measured,
        simulated,
        Evidence.MODELLED,
        Status.ARITHMETIC_ONLY if ladder.stages_apart <= 1 else Status.DIFFERS,
        _SERVERS,
        "A rate within one stage counts as a match. The fit left out its set-up.",
        tests_us=True,
    )


def claims(checked: TierValidation, servers: ServersCheck, scenarios: Sequence[SizedScenario]) -> list[Claim]:
    return [
        *_slide_11(checked.talk.slide_11),
        *_shapes(checked.talk, checked.reported),
        *_error_claims(checked.calibration),
        *_load_claims(servers),
        *_coverage_claims(servers),
        *map(_ladder_claim, servers.ladders),
        *(claim for scenario in scenarios for claim in _scenario_claims(scenario)),
    ]


def findings(
    checked: TierValidation, servers: ServersCheck, scenarios: Sequence[SizedScenario]
) -> list[Finding]:
    fitted, slide, hopper = checked.calibration, checked.talk.slide_11, servers.kept[0]
    whole = next(one for one in servers.every_row if one.gpus == hopper.gpus)
    near = sum(ladder.stages_apart <= 1 for ladder in servers.ladders)
    large, small, tpot, ttft = sorted(_coverage_claims(servers), key=lambda claim: claim.id)
    texts = [
        f"For vLLM under load on H100 and H200 GPUs, the simulator misses the mean time to first token by "
        f"{hopper.ttft:.0%} and the time per output token by {hopper.tpot:.0%}, on set-ups that its fit left out. "
        f"With the doubtful rows of that data as well, it misses them by {whole.ttft:.0%} and {whole.tpot:.0%}. "
        f"It finds the rate at which a real fleet saturates, to within one stage, on {near} of "
        f"{len(servers.ladders)} published load tests.",
        f"For one request on an idle server, the model misses {fitted.check_points} published times that it was "
        f"not fitted to by {fitted.check_error:.1%}. Its form was chosen with them in view.",
        f"On the talk's slide 11 the model is off by {slide.error:.1%}, against {slide.micron_error:.1%} for "
        "Micron's own, with no constant fitted to the slide. We chose how to read the slide's batch after seeing "
        f"it, so this is no blind test. On slide 12 the same closed form is off by {checked.talk.slide_12.error:.0%}.",
        f"The range of a prediction holds the mean time to first token of {ttft.reproduced:.0f}% of the left-out runs, "
        f"and their time per token of {tpot.reproduced:.0f}%. The gain in throughput from a tier is missed by "
        f"{small.reproduced:.0f} points where it is under 50%, and by {large.reproduced:.0f} where it is larger.",
    ]
    backing = (
        tuple(
            f"tiers.load.hopper.{name}_error{rows}" for rows in ("", "_all_rows") for name in ("ttft", "tpot")
        ),
        ("tiers.check_error",),
        ("tiers.slide11.error", "tiers.slide11.micron_error", "tiers.slide12.error"),
        (ttft.id, tpot.id, small.id, large.id),
    )
    return [Finding(text, Evidence.MODELLED, ids) for text, ids in zip(texts, backing, strict=True)] + [
        Finding(
            f"For {sizing['name']}, served by {sizing['server']}: {sizing['recommendation']}",
            Evidence(sizing["time_evidence"]),
            tuple(claim.id for claim in _scenario_claims(one)),
        )
        for one in scenarios
        if (sizing := one.sizing) and sizing["log"]
    ]
