"""What the residency tests found, in whole sentences."""

from collections.abc import Iterator, Mapping, Sequence

from cachecliff.cliff.anchors import MB
from cachecliff.cliff.fit import Fit
from cachecliff.cliff.posthoc import Mechanisms, PostHoc, PublishedPoint
from cachecliff.cliff.seal import Inconclusive
from cachecliff.cliff.verdict import LawScore, ShownVerdict, Verdict
from cachecliff.evidence import Claim, Evidence, Finding, Status, weakest
from cachecliff.report.claims import own_claim
from cachecliff.wording import listed, that_hold

_FIXED_SHARE = "a blob is half evicted by a fixed share of the cache"
_FIXED_BYTES = "a blob is half evicted by a fixed number of bytes"
_LRU = "the cache evicts its least recently used line"
_LAWS = {
    "ratio-published": f"the published law that {_FIXED_SHARE}",
    "ratio": f"the fitted law that {_FIXED_SHARE}",
    "bytes-published": f"the published law that {_FIXED_BYTES}",
    "bytes": f"the fitted law that {_FIXED_BYTES}",
    "capacity": "the law that a blob lasts until the rest of the cache is full",
    "effective-capacity": "the law that a blob lasts until a fixed part of the cache is full",
    "lru": f"the law that {_LRU}",
    "lru-copied-reads": f"the law that {_LRU} and copies reads between its partitions",
    "lru-copied": f"the law that {_LRU} and copies reads and writes between its partitions",
}
_LAWS |= {f"{law}-whole": f"the whole-read form of {_LAWS[law]}" for law in _LAWS if law.startswith("lru")}
_OUTCOMES = {
    "consistent": "passed",
    "narrow": "passed, but only just",
    "falsified": "failed",
    "inconclusive": "could not be decided",
}
# Past this many, a list of laws hides the one that passed.
_MOST_NAMED = 2

_POLLUTERS = {
    "writes": "Writes",
    "shared-reads": "Reads that several blocks share",
    "evict-first": "Reads marked evict-first",
}
_AGAINST_READS = {
    "same": "{} evicted a blob as fast as plain reads did.",
    "gentler": "{} evicted a blob more slowly than plain reads did.",
    "harsher": "{} evicted a blob faster than plain reads did.",
    "inconclusive": "{} could not be shown to evict a blob at the pace of plain reads, nor at another.",
}
_OPINIONS = {
    "protection": "The sealed rule",
    "scatter": "A second opinion, from a scattered blob,",
    "set-aside-steps": "A second opinion, from the sizes of set-aside that the GPU grants,",
}
_PROTECTION = {
    "way-partition": "{} finds that protected lines get a fixed number of ways in each cache set.",
    "global-quota": "{} finds that protected lines share one quota over the whole cache.",
    "inconclusive": "{} cannot tell whether protection is a part of each cache set or one quota.",
}
_COMPARED = {
    "whole-read": "The timed whole read and the profiler's count of bytes",
    "prefill": "The predicted and the measured times of prefills",
    "load": "The predicted and the measured times of prefills after a load from host memory",
    "decode": "The predicted and the measured times of decode steps",
}
_AGREEMENT = {"agrees": "{} agree.", "disagrees": "{} disagree.", "inconclusive": "{} could not be compared."}
_QUESTIONS = ((_POLLUTERS, _AGAINST_READS), (_OPINIONS, _PROTECTION), (_COMPARED, _AGREEMENT))


def _law(name: str) -> str:
    return _LAWS.get(name, f"the law {name}")


def retry_command(test: str, run_name: str) -> str:
    return f"cachecliff retry {test} --name {run_name}"


def _why_exploratory(verdict: Verdict) -> str:
    if verdict.first_seen:
        return f"This verdict is exploratory, because its data had already been seen as {verdict.first_seen}."
    return "This verdict is exploratory, because the prediction was changed after its data had been sought."


def on_reported(
    fitted: Fit, analysis: PostHoc, verdict: ShownVerdict, claims: Sequence[Claim]
) -> Iterator[Finding]:
    halves = [(seen.half_survival_bytes or 0) / MB for seen in verdict.observations]
    for law in (law for law in verdict.laws if law.law == "ratio-published"):
        text = (
            "The publication's law says that data left in a GPU's L2 cache (a blob) is half evicted once other "
            f"traffic reaches a fixed share of the cache. On the L40S that law {_OUTCOMES[law.outcome]}. It "
            f"predicts {law.predicted_bytes[0] / MB:.1f} MB of traffic for every blob, where the publication "
            f"reports {min(halves):g} to {max(halves):g} MB, which is a root-mean-square error of "
            f"{(law.rmse_bytes or 0) / MB:.1f} MB. We knew those figures beforehand, so this test is not blind."
        )
        text += f" {_why_exploratory(verdict)}" * verdict.exploratory
        stated = [claim.id for claim in claims if claim.id.startswith("residency.half_survival.")]
        ids = ("residency.ratio_verdict", "residency.ratio_rmse", "residency.ratio_prediction", *stated)
        yield Finding(text, law.evidence, ids)
    (fit, evidence), sweep = fitted.found(), analysis.sweep
    text = (
        f"Our own fit puts that share at {fit.x_half:.3f} of the cache, with R² = {fit.r_squared:.3f}. The "
        f"publication's text allows any share from {sweep[0].x_half:g} to {sweep[-1].x_half:g}, and the law "
        f"fails at {sum(point.outcome == 'falsified' for point in sweep)} of the {len(sweep)} that we tried."
    )
    yield Finding(text, evidence, ("residency.x_half", "residency.r_squared"))
    for claim in claims:
        if claim.id == "residency.laws_fitting_all" and claim.reproduced == 0:
            text = (
                "Neither that law nor its rival, that a blob lasts until the rest of the cache is full, fits "
                "all four GPUs."
            )
            yield Finding(text, claim.evidence, (claim.id,))


def _largest_miss(points: Sequence[PublishedPoint], law: str) -> float:
    return max((point.miss.get(law, 0) for point in points), default=0)


def mechanism_claims(found: Mechanisms) -> Iterator[Claim]:
    note, source = "The law was written with these figures in view.", "residency/mechanisms.json"
    for key, title, points, law in (
        ("lru_held_out", "plain LRU on the held-out GPU", found.held_out, "lru-whole"),
        ("lru_trained", "plain LRU on the training GPUs", found.trained, "lru-whole"),
        (
            "copied_reads",
            "LRU with copied reads on the training GPUs",
            found.trained,
            "lru-copied-reads-whole",
        ),
    ):
        name, miss = f"residency.mechanism.{key}", _largest_miss(points, law)
        yield own_claim(name, f"Largest miss of {title}", "× L2", miss, found.evidence, source, note)


def on_mechanisms(found: Mechanisms) -> Finding:
    trained, held_out = (
        listed(list(dict.fromkeys(p.device for p in part))) for part in (found.trained, found.held_out)
    )
    text = (
        f"Suppose instead that {_LRU}, a hypothesis that has no verdict because we chose it with the figures in "
        "view. It needs no fitted constant, and misses the published ranges by at "
        f"most {_largest_miss(found.held_out, 'lru-whole'):.3f} of the cache on the {held_out}, and by "
        f"{_largest_miss(found.trained, 'lru-whole'):.3f} on the {trained}. If those copy reads between the two "
        f"partitions of their L2, their miss is {_largest_miss(found.trained, 'lru-copied-reads-whole'):.3f}."
    )
    return Finding(text, found.evidence, tuple(claim.id for claim in mechanism_claims(found)))


def _is_narrow(law: LawScore, verdict: ShownVerdict) -> bool:
    """The rule asks only that an interval overlap its band, so a law can pass with a point outside it."""
    return law.outcome == "consistent" and any(
        abs(seen.half_survival_bytes - predicted) > verdict.band_bytes
        for predicted, seen in zip(law.predicted_bytes, verdict.observed(law), strict=False)
        if seen.scored and seen.half_survival_bytes is not None
    )


def _sentences(outcomes: Mapping[str, str], judgements: Mapping[str, str], brief: bool) -> Iterator[str]:
    for outcome, result in _OUTCOMES.items():
        laws = [_law(law) for law, its in outcomes.items() if its == outcome]
        if brief and len(laws) > _MOST_NAMED and outcome in ("falsified", "inconclusive"):
            how_many = "all" if len(laws) == len(outcomes) else len(laws)
            yield f"Of its {len(outcomes)} laws, {how_many} {result}."
        else:
            yield from (f"{law[0].upper()}{law[1:]} {result}." for law in laws)
    for question, outcome in judgements.items():
        if question != "protection" and judgements.get("protection") == outcome != "inconclusive":
            yield f"{_OPINIONS.get(question, question)} agrees."
            continue
        subject, answers = next(((s[question], a) for s, a in _QUESTIONS if question in s), (question, {}))
        yield answers.get(outcome, "The question {} was answered as " + f"{outcome}.").format(subject)


def outcomes_in_words(verdict: ShownVerdict, brief: bool = False) -> Iterator[str]:
    if verdict.inconclusive:
        yield f"The measurement was inconclusive: {verdict.inconclusive.rstrip('.')}."
        return
    outcomes = {law.law: "narrow" if _is_narrow(law, verdict) else law.outcome for law in verdict.laws}
    judgements = {"whole-read": verdict.byte_true} if verdict.byte_true else verdict.judgements
    yield from _sentences(outcomes, judgements, brief)
    if verdict.exploratory:
        yield _why_exploratory(verdict)


def _retry(test: str, run_name: str) -> str:
    return f"To measure again, run `{retry_command(test, run_name)}` and then the study."


def on_failure(failed: Inconclusive, run_name: str) -> str:
    why = failed.inconclusive.rstrip(".")
    return f"The test {failed.test} is sealed, but its job failed ({why}). {_retry(failed.test, run_name)}"


def verdict_claims(verdict: ShownVerdict) -> list[Claim]:
    """What was found on a device that was measured here: each law's outcome, and each judgement."""
    if verdict.evidence != Evidence.MEASURED or verdict.inconclusive:
        return []
    device = "a CPU" if verdict.protocol.device == "cpu" else f"the {verdict.protocol.model}"

    def claim(key: str, title: str, outcome: str, evidence: Evidence, narrow: bool = False) -> Claim:
        notes = {"It passed, but only just.": narrow, _why_exploratory(verdict): verdict.exploratory}
        return Claim(
            f"residency.test.{verdict.test}.{key}",
            f"{title[0].upper()}{title[1:]}, on {device}",
            "",
            None,
            outcome,
            evidence,
            Status.REPRODUCED,
            f"residency/tests/{verdict.test}/verdict.json",
            " ".join(that_hold(notes)),
        )

    names = {key: words.rstrip(",") for key, words in (_OPINIONS | _COMPARED).items()}
    names |= {key: f"{words}, against plain reads" for key, words in _POLLUTERS.items()}
    return [
        claim(law.law, _law(law.law), law.outcome, law.evidence, _is_narrow(law, verdict))
        for law in verdict.laws
    ] + [
        claim(question, names.get(question, question), outcome, _judged_evidence(verdict))
        for question, outcome in verdict.judgements.items()
    ]


def _judged_evidence(verdict: ShownVerdict) -> Evidence:
    return Evidence.MODELLED if verdict.protocol.kind == "step-times" else Evidence(verdict.evidence)


def on_test(verdict: ShownVerdict | Inconclusive, run_name: str) -> Finding:
    if isinstance(verdict, Inconclusive):
        why = verdict.inconclusive.rstrip(".")
        text = (
            f"The test {verdict.test} is inconclusive, because its training gave no prediction to seal ({why}). "
            "To measure afresh, run with a new --name on an idle machine."
        )
        return Finding(text, Evidence.MEASURED)
    on_cpu = verdict.protocol.device == "cpu"
    where = "a CPU's L2 cache, so it says nothing of GPUs" if on_cpu else f"the {verdict.protocol.model}"
    start = f"The test {verdict.test} was sealed and then run on {where}."
    if verdict.replay:
        start = f"The test {verdict.test} judges figures reported for {where}, so it is not blind."
    said = [
        start,
        *outcomes_in_words(verdict, brief=True),
        *[_retry(verdict.test, run_name)] * bool(verdict.inconclusive),
    ]
    evidence = weakest([_judged_evidence(verdict), verdict.evidence, *(law.evidence for law in verdict.laws)])
    return Finding(" ".join(said), evidence, tuple(claim.id for claim in verdict_claims(verdict)))


def on_earlier(verdict: Verdict, evidence: Evidence) -> Finding:
    kind = "exploratory" if verdict.exploratory else "pre-registered"
    start = f"An earlier {kind} verdict of the test {verdict.test} still stands in the ledger."
    return Finding(
        " ".join([start, *_sentences(verdict.outcomes, verdict.judgements, brief=False)]), evidence
    )
