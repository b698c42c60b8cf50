"""What the residency tests found, in plain words."""

from collections.abc import Iterator, Sequence
from typing import Any

from cachecliff.cliff.anchors import MB
from cachecliff.evidence import Claim, Evidence, weakest

Json = dict[str, Any]


def replay_findings(fitted: Json, analysis: Json, verdict: Json, claims: Sequence[Claim]) -> Iterator[Json]:
    halves = [seen["half_survival_bytes"] / MB for seen in verdict["observations"]]
    for law in verdict["laws"]:
        if law["law"] == "ratio-published":
            text = (
                f"The published law that a blob is half evicted at a fixed share of the L2 is {law['outcome']} "
                f"on the L40S: it predicts {law['predicted_bytes'][0] / MB:.1f} MB of pollution for every blob, "
                f"against {min(halves):g} to {max(halves):g} MB (RMSE {law['rmse_bytes'] / MB:.1f} MB). This is "
                f"{'an exploratory' if verdict['exploratory'] else 'a'} replay, not a blind test."
            )
            yield {"text": text, "evidence": law["evidence"]}
    fit, sweep = fitted["fit"], analysis["sweep"]
    falsified = sum(point["outcome"] == "falsified" for point in sweep)
    text = (
        f"Our refit puts that share at x½ = {fit['x_half']:.3f}, with a sharpness of k = {fit['k']:.2f} and "
        f"R² = {fit['r_squared']:.3f}. The publication's text allows any share from {sweep[0]['x_half']:g} to "
        f"{sweep[-1]['x_half']:g}, and the law fails at {falsified} of the {len(sweep)} that we tried."
    )
    yield {"text": text, "evidence": fitted["evidence"]}
    for claim in claims:
        if claim.id == "residency.laws_fitting_all" and claim.reproduced == 0:
            text = (
                "Neither that law nor its rival, that a blob lasts until the rest of the cache is full, fits "
                "all four GPUs."
            )
            yield {"text": text, "evidence": claim.evidence}


def _law_in_words(law: Json, verdict: Json) -> str:
    """The rule asks only that an interval overlap its band, so a pass can be a narrow one."""
    outside = sum(
        abs(seen["half_survival_bytes"] - predicted) > verdict["band_bytes"]
        for predicted, seen in zip(law["predicted_bytes"], verdict["observations"], strict=False)
        if seen["scored"] and seen["half_survival_bytes"] is not None
    )
    return f"{law['law']}{' (narrowly)' if outside and law['outcome'] == 'consistent' else ''}"


def finding_of(verdict: Json) -> Json:
    test = verdict["test"]
    if verdict["inconclusive"]:
        text = (
            f"Test {test} is inconclusive: {verdict['inconclusive'].rstrip('.')}. To measure afresh, run with a "
            "new --name."
        )
        return {"text": text, "evidence": verdict.get("evidence", Evidence.MEASURED)}
    said = [f"The timed estimator {verdict['byte_true']}."] if "byte_true" in verdict else []
    for outcome in ("falsified", "consistent", "inconclusive"):
        if names := [_law_in_words(law, verdict) for law in verdict["laws"] if law["outcome"] == outcome]:
            said.append(f"{outcome.capitalize()} laws: {', '.join(names)}.")
    if "(narrowly)" in "".join(said):
        said.append("In a narrow pass a point lies outside the band, and only its interval reaches in.")
    protocol = verdict["protocol"]
    where = (
        "a CPU's L2, which says nothing of GPUs"
        if protocol["device"] == "cpu"
        else f"the {protocol['model']}"
    )
    start = f"{'An exploratory' if verdict['exploratory'] else 'A sealed'} test, {test}, on {where}."
    return {
        "text": " ".join([start, *said]),
        "evidence": weakest([verdict["evidence"], *(law["evidence"] for law in verdict["laws"])]),
    }


def waiting_note(test: str) -> str:
    return (
        f"Test {test} is not measured yet. On its device, run `cachecliff probe --seal SEAL -o FILE` with "
        f"residency/tests/{test}/seal.json from the results, then name FILE as the campaign's `measurement`."
    )
