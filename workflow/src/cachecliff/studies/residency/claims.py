"""The residency publication's figures beside ours."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cachecliff.cliff.anchors import MB
from cachecliff.documents import read_yaml
from cachecliff.errors import InputError
from cachecliff.evidence import Claim, Evidence, Status, status_of
from cachecliff.files import json_bytes, read_json, six_digits
from cachecliff.receipts.formats import document
from cachecliff.report.residency.findings import finding_of, replay_findings, waiting_note

Json = dict[str, Any]
FOLLOW_UPS = {
    "l40s-dense": "Denser L40S grid",
    "set-conflict": "Set-conflict probe",
    "byte-true": "Byte-true cross-check",
}
_FIT, _REPLAY = "residency/fits/anchors.json", "residency/replay.json"


def _test_file(test: str, name: str = "verdict") -> str:
    return f"residency/tests/{test}/{name}.json"


@dataclass(frozen=True)
class _Publication:
    path: Path
    figures: Json

    def claim(
        self,
        key: str,
        title: str,
        unit: str,
        ours: float | str | None,
        evidence: str,
        source: str,
        note: str = "",
    ) -> Claim:
        try:
            value, tolerance = self.figures[key]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path}: needs `{key}: [value, tolerance]`.") from error
        ours = six_digits(ours) if isinstance(ours, float) else ours
        status = status_of(value, ours, Evidence(evidence), tolerance)
        return Claim(f"residency.{key}", title, unit, value, ours, Evidence(evidence), status, source, note)


def _fit_claims(said: _Publication, fitted: Json, analysis: Json) -> Iterator[Claim]:
    fit, evidence = fitted["fit"], fitted["evidence"]
    error = f"The refit's standard error is {fit['x_half_error']:.2g}."
    yield said.claim("k", "Cliff sharpness k", "", fit["k"], evidence, _FIT, "Judged by the published error.")
    yield said.claim("k_error", "Standard error of k", "", fit["k_error"], evidence, _FIT)
    yield said.claim("x_half", "Half-survival x½", "× L2", fit["x_half"], evidence, _FIT, error)
    yield said.claim(
        "r_squared",
        "R² of the fit",
        "",
        fit["r_squared"],
        evidence,
        _FIT,
        "The publication's own anchors are not public.",
    )
    yield said.claim("fit_rmse", "RMSE of the fit", "", fit["rmse"], evidence, _FIT)
    refit_mb = analysis["refit_prediction_bytes"] / MB
    yield said.claim(
        "ratio_prediction", "Ratio law on the L40S", "MB", refit_mb, evidence, _REPLAY, "From the refit."
    )


def _arithmetic_claims(said: _Publication, analysis: Json, verdict: Json) -> Iterator[Claim]:
    def claim(key: str, title: str, unit: str, ours: float, note: str = "") -> Claim:
        return said.claim(key, title, unit, ours, Evidence.REPORTED, _REPLAY, note)

    form, trained = analysis["capacity_fit"], analysis["back_test"]
    yield claim("implied_x_half", "x½ behind the published prediction", "× L2", analysis["published_x_half"])
    yield claim("null_prediction", "Absolute-byte null", "MB", analysis["null_from_published_bytes"] / MB)
    yield claim("capacity_slope", "Capacity form: slope", "", form["slope"], "Post hoc.")
    yield claim("capacity_offset", "Capacity form: offset", "MB", form["offset_bytes"] / MB, "Post hoc.")
    for row in trained:
        if (key := f"capacity_share.{row['device']}") in said.figures:
            yield claim(key, f"L − b on the {row['device']}", "× L2", row["capacity_share"])
    shares = [100 * row["blob_share"] for row in trained]
    held_out = 100 * verdict["observations"][0]["blob_bytes"] / verdict["protocol"]["l2_bytes"]
    yield claim("blob_share.smallest_trained", "Blob's share of the largest trained cache", "%", min(shares))
    yield claim("blob_share.largest_trained", "Blob's share of the smallest trained cache", "%", max(shares))
    yield claim("blob_share.held_out", "The same blob's share of the L40S cache", "%", held_out)


def _conclusion_claims(said: _Publication, analysis: Json, verdict: Json) -> Iterator[Claim]:
    laws, source = {law["law"]: law for law in verdict["laws"]}, _test_file(verdict["test"])
    if ratio := laws.get("ratio-published"):
        yield said.claim(
            "ratio_rmse", "RMSE of the ratio law", "MB", ratio["rmse_bytes"] / MB, ratio["evidence"], source
        )
        note = "A replay on reported figures, under our rule."
        yield said.claim(
            "ratio_verdict",
            "Ratio law on the held-out GPU",
            "",
            ratio["outcome"],
            ratio["evidence"],
            source,
            note,
        )
    if ratio and (capacity := laws.get("capacity")):
        back_tested = all(row["within_band"] for row in analysis["back_test"])
        fitting = (ratio["outcome"] != "falsified") + (capacity["outcome"] != "falsified" and back_tested)
        title = "Of the ratio and capacity laws, how many fit all four GPUs"
        yield said.claim("laws_fitting_all", title, "", fitting, analysis["evidence"]["back_test"], _REPLAY)


def _held_out_claims(replayed: Json, verdicts: list[Json]) -> Iterator[Claim]:
    """The reported points themselves. Only a measurement of the same device and blob shares can test them."""
    sealed = replayed["protocol"]
    live = [
        (share, seen, verdict["test"])
        for verdict in verdicts
        if verdict.get("evidence") == Evidence.MEASURED and verdict["protocol"]["model"] == sealed["model"]
        for share, seen in zip(verdict["protocol"]["blobs"], verdict["observations"], strict=False)
        if seen["half_survival_bytes"] is not None
    ]
    for share, point in zip(sealed["blobs"], replayed["observations"], strict=True):
        blob_mb, stated_mb = point["blob_bytes"] / MB, point["half_survival_bytes"] / MB
        head = (
            f"residency.half_survival.{blob_mb:g}",
            f"L40S half-survival, {blob_mb:g} MB blob",
            "MB",
            stated_mb,
        )
        seen, test = next(
            ((seen, test) for other, seen, test in live if abs(other - share) < 0.02), (None, None)
        )
        if seen is None or test is None:
            note = "No L40S has been measured here."
            yield Claim(*head, None, Evidence.REPORTED, Status.NOT_RUN, _test_file(replayed["test"]), note)
            continue
        ours_mb = six_digits(seen["half_survival_bytes"] / MB)
        status = status_of(stated_mb, ours_mb, Evidence.MEASURED, replayed["band_bytes"] / MB)
        yield Claim(*head, ours_mb, Evidence.MEASURED, status, _test_file(test), "Judged by the sealed band.")


def _follow_up_claims(sealed_tests: set[str], verdicts: list[Json]) -> Iterator[Claim]:
    measured = {
        verdict["test"]: verdict for verdict in verdicts if verdict.get("evidence") == Evidence.MEASURED
    }
    for test, title in FOLLOW_UPS.items():
        head = f"residency.follow_up.{test}", title, "", None
        if verdict := measured.get(test):
            ratio = next((law["outcome"] for law in verdict["laws"] if law["law"] == "ratio-published"), None)
            outcome = verdict.get("byte_true") or ratio or "inconclusive"
            status = Status.REPRODUCED if outcome in {"agrees", "falsified"} else Status.DIFFERS
            note = "Judged by whether it bears out the publication's conclusion."
            yield Claim(*head, outcome, Evidence.MEASURED, status, _test_file(test), note)
        elif test in sealed_tests:
            note = "Designed by the publication and sealed here. It has not run on a GPU."
            yield Claim(*head, None, Evidence.REPORTED, Status.NOT_RUN, _test_file(test, "seal"), note)


def summarise(
    *,
    published: Path,
    fit: Path,
    analysis: Path,
    seals: list[Path],
    verdicts: list[Path],
    replay: str,
    summary: Path,
) -> None:
    said = _Publication(published, read_yaml(published))
    fitted, analysed = read_json(fit), read_json(analysis)
    by_test = {verdict["test"]: verdict for verdict in map(read_json, verdicts)}
    replayed = by_test.pop(replay)
    others, tests = list(by_test.values()), [read_json(path)["test"] for path in seals]
    claims = [
        *_fit_claims(said, fitted, analysed),
        *_arithmetic_claims(said, analysed, replayed),
        *_conclusion_claims(said, analysed, replayed),
        *_held_out_claims(replayed, others),
        *_follow_up_claims(set(tests), others),
    ]
    amended = {_test_file(verdict["test"]) for verdict in (replayed, *others) if verdict.get("exploratory")}
    amended |= {_FIT, _REPLAY} if replayed["exploratory"] else set()
    claims = [
        replace(claim, note=f"Exploratory: amended after an attempt. {claim.note}".strip())
        if claim.source in amended
        else claim
        for claim in claims
    ]
    findings = [*replay_findings(fitted, analysed, replayed, claims), *map(finding_of, others)]
    waiting = [test for test in tests if test not in {replay, *by_test, *FOLLOW_UPS}]
    fields = {
        "findings": findings,
        "claims": claims,
        "tests": tests,
        "not_run": list(map(waiting_note, waiting)),
    }
    summary.write_bytes(json_bytes(document("summary", **fields)))
