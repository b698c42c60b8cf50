"""The residency publication's figures beside ours."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cachecliff.cliff.anchors import MB
from cachecliff.cliff.fit import Fit
from cachecliff.cliff.posthoc import Mechanisms, PostHoc
from cachecliff.cliff.seal import Inconclusive, Seal, seal_of
from cachecliff.cliff.verdict import ShownVerdict, Verdict, verdict_of
from cachecliff.documents import read_yaml
from cachecliff.errors import InputError
from cachecliff.evidence import Claim, Evidence, Status, Summary, status_of
from cachecliff.files import json_bytes, read_as, read_json, six_digits
from cachecliff.probe.advice import advice
from cachecliff.probe.measurement import read_measurement
from cachecliff.records import Json, encode
from cachecliff.report.residency import experiments, findings
from cachecliff.report.residency.claim_words import FOLLOW_UPS, NOTES, TITLES

_FIT, _POST_HOC = "residency/fits/anchors.json", "residency/replay.json"


@dataclass(frozen=True)
class ResidencySummary(Summary):
    """`said` has each test's sentences, and `earlier` the verdicts that no current test shows."""

    tests: tuple[str, ...]
    experiments: tuple[experiments.ExperimentRow, ...]
    said: Mapping[str, tuple[str, ...]]
    advice: Mapping[str, tuple[str, ...]]
    earlier: tuple[Verdict, ...]


def _test_file(test: str, name: str = "verdict") -> str:
    return f"residency/tests/{test}/{name}.json"


@dataclass(frozen=True)
class _Publication:
    path: Path
    figures: Json

    def claim(
        self, key: str, ours: float | str | None, evidence: Evidence, source: str, **words: object
    ) -> Claim:
        try:
            value, tolerance = self.figures[key]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path}: needs `{key}: [value, tolerance]`.") from error
        ours = six_digits(ours) if isinstance(ours, float) else ours
        title, unit = TITLES.get(key) or TITLES[key.partition(".")[0]]
        status, note = status_of(value, ours, evidence, tolerance), NOTES.get(key, "").format(**words)
        return Claim(
            f"residency.{key}", title.format(**words), unit, value, ours, evidence, status, source, note
        )


def _fit_claims(said: _Publication, fitted: Fit, analysis: PostHoc) -> Iterator[Claim]:
    fit, evidence = fitted.found()
    figures = {"k": fit.k, "k_error": fit.k_error, "x_half": fit.x_half, "r_squared": fit.r_squared}
    for key, ours in (figures | {"fit_rmse": fit.rmse}).items():
        yield said.claim(key, ours, evidence, _FIT, error=fit.x_half_error)
    yield said.claim("ratio_prediction", analysis.refit_prediction_bytes / MB, evidence, _POST_HOC)


def _arithmetic_claims(said: _Publication, analysis: PostHoc, verdict: ShownVerdict) -> Iterator[Claim]:
    shares, l2_bytes = [100 * row.blob_share for row in analysis.back_test], verdict.protocol.l2_bytes or 0
    trained = {f"capacity_share.{row.device}": row.capacity_share for row in analysis.back_test}
    figures = {
        "implied_x_half": analysis.published_x_half,
        "null_prediction": analysis.null_from_published_bytes / MB,
        "capacity_slope": analysis.capacity_fit.slope,
        "capacity_offset": analysis.capacity_fit.offset_bytes / MB,
        **{key: share for key, share in trained.items() if key in said.figures},
        "blob_share.smallest_trained": min(shares),
        "blob_share.largest_trained": max(shares),
        "blob_share.held_out": 100 * verdict.observations[0].blob_bytes / l2_bytes,
    }
    for key, ours in figures.items():
        yield said.claim(key, ours, Evidence.REPORTED, _POST_HOC, device=key.partition(".")[2])


def _conclusion_claims(said: _Publication, analysis: PostHoc, verdict: ShownVerdict) -> Iterator[Claim]:
    laws, source = {law.law: law for law in verdict.laws}, _test_file(verdict.test)
    if ratio := laws.get("ratio-published"):
        yield said.claim("ratio_rmse", ratio.rmse_bytes and ratio.rmse_bytes / MB, ratio.evidence, source)
        yield said.claim("ratio_verdict", ratio.outcome, ratio.evidence, source)
    if ratio and (capacity := laws.get("capacity")):
        back_tested = all(row.within_band for row in analysis.back_test)
        fitting = (ratio.outcome != "falsified") + (capacity.outcome != "falsified" and back_tested)
        yield said.claim("laws_fitting_all", fitting, analysis.evidence["back_test"], _POST_HOC)


def _held_out_claims(reported: ShownVerdict, measured: list[ShownVerdict]) -> Iterator[Claim]:
    """The reported points themselves. Only a measurement of the same device and blob shares can test them."""
    # The publication timed whole reads, so a test that scores those comes first.
    live = [
        (share, seen.half_survival_bytes, verdict.test)
        for verdict in sorted(measured, key=lambda verdict: not verdict.whole_read)
        if verdict.protocol.model == reported.protocol.model and verdict.protocol.kind == "survival"
        for share, seen in zip(
            verdict.protocol.blobs, verdict.whole_read or verdict.observations, strict=False
        )
        if seen.half_survival_bytes is not None
    ]
    title, unit = TITLES["half_survival"]
    for share, point in zip(reported.protocol.blobs, reported.observations, strict=True):
        blob_mb, stated_mb = point.blob_bytes / MB, (point.half_survival_bytes or 0) / MB
        head = f"residency.half_survival.{blob_mb:g}", title.format(blob_mb=blob_mb), unit, stated_mb
        if found := [(half, test) for other, half, test in live if abs(other - share) < 0.02]:
            ours_mb, source = six_digits(found[0][0] / MB), _test_file(found[0][1])
            status = status_of(stated_mb, ours_mb, Evidence.MEASURED, reported.band_bytes / MB)
            yield Claim(*head, ours_mb, Evidence.MEASURED, status, source, NOTES["half_survival"])
        else:
            source = _test_file(reported.test)
            yield Claim(*head, None, Evidence.REPORTED, Status.NOT_RUN, source, NOTES["no_l40s"])


def _follow_up_claims(tests: Sequence[str], measured: list[ShownVerdict]) -> Iterator[Claim]:
    by_test = {verdict.test: verdict for verdict in measured}
    for test, title in FOLLOW_UPS.items():
        head = f"residency.follow_up.{test}", title, "", None
        outcome = None
        if verdict := by_test.get(test):
            outcome = verdict.byte_true or verdict.judgements.get("protection")
            outcome = outcome or verdict.outcomes.get("ratio-published")
        if outcome and outcome != "inconclusive":
            # The publication takes no side on protection, so either answer completes its design.
            status = Status.DIFFERS if outcome in {"disagrees", "consistent"} else Status.REPRODUCED
            yield Claim(*head, outcome, Evidence.MEASURED, status, _test_file(test), NOTES["follow_up"])
        elif test in tests:
            note = NOTES["follow_up_inconclusive" if verdict else "follow_up_waiting"]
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
    mechanisms: Path | None = None,
    measurements: Sequence[Path] = (),
    set_aside: Sequence[Path] = (),
    set_aside_evidence: Sequence[str] = (),
    run_name: str = "local",
) -> None:
    """`replay` is the id of the test on reported figures, and `set_aside` the verdicts of `verdict.set_aside`."""
    said = _Publication(published, read_yaml(published))
    fitted, analysed = read_as(Fit, fit), read_as(PostHoc, analysis)
    sealed = [seal_of(read_json(path), path) for path in seals]
    judged = {verdict.test: verdict for verdict in (verdict_of(read_json(path), path) for path in verdicts)}
    shown = {test: verdict for test, verdict in judged.items() if isinstance(verdict, ShownVerdict)}
    reported, tests = shown[replay], tuple(seal.test for seal in sealed)
    measured = [verdict for verdict in shown.values() if verdict.evidence == Evidence.MEASURED]
    exploratory = {_test_file(test) for test, verdict in shown.items() if verdict.exploratory}
    exploratory |= {_FIT, _POST_HOC} if reported.exploratory else set()
    claims = tuple(
        replace(claim, note=f"{NOTES['exploratory']} {claim.note}".strip())
        if claim.source in exploratory
        else claim
        for claim in (
            *_fit_claims(said, fitted, analysed),
            *_arithmetic_claims(said, analysed, reported),
            *_conclusion_claims(said, analysed, reported),
            *_held_out_claims(reported, measured),
            *_follow_up_claims(tests, measured),
        )
    )
    on_show = [other for verdict in shown.values() for other in verdict.other_verdicts]
    current = {(verdict.seal, verdict.measurement) for verdict in shown.values()}
    aside = zip((read_as(Verdict, path) for path in set_aside), set_aside_evidence, strict=True)
    dropped = [(one, Evidence(its)) for one, its in aside if (one.seal, one.measurement) not in current]
    earlier = [one for one, _ in dropped if one not in on_show]
    in_ledger = [seal for seal in sealed if isinstance(seal, Seal)]
    failed = [one for seal in in_ledger if isinstance(one := judged.get(seal.test), Inconclusive)]
    others = [verdict for test, verdict in judged.items() if test != replay and verdict not in failed]
    waiting = [seal for seal in in_ledger if seal.test not in {*judged, *(one.test for one in earlier)}]
    forms = mechanisms and read_as(Mechanisms, mechanisms)
    found = ResidencySummary(
        findings=(
            *findings.on_reported(fitted, analysed, reported, claims),
            *([findings.on_mechanisms(forms)] if forms else []),
            *(findings.on_test(verdict, run_name) for verdict in others),
            *(findings.on_earlier(verdict, evidence) for verdict, evidence in dropped),
        ),
        claims=(
            *claims,
            *(findings.mechanism_claims(forms) if forms else ()),
            *(claim for verdict in measured for claim in findings.verdict_claims(verdict)),
        ),
        tests=tests,
        not_run=(
            *(findings.on_failure(one, run_name) for one in failed),
            *experiments.waiting_note(waiting, run_name),
        ),
        experiments=experiments.table(in_ledger, judged, earlier, run_name),
        said={test: tuple(findings.outcomes_in_words(verdict)) for test, verdict in shown.items()},
        advice={
            path.parent.name: tuple(advice(read_measurement(path)))
            for path in measurements
            if path.parent.name in shown
        },
        earlier=tuple(earlier),
    )
    summary.write_bytes(json_bytes(encode(found)))
