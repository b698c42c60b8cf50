"""Kinds of pollution: the survival campaign with an arm for each polluter, judged against plain reads."""

from math import inf
from typing import TYPE_CHECKING, Any

from cachecliff.probe.experiments import INCONCLUSIVE, Experiment, Judgement, survival
from cachecliff.probe.protocol import EVICT_FIRST, SHARED_READS, UNPROTECTED, WRITES, Protocol

if TYPE_CHECKING:
    from cachecliff.probe.curves import SurvivalCurve

RULE = (
    "Each polluter is compared with plain reads on the half-survival point of the sampled lines, for every "
    "blob that is low-confidence under neither. The difference, polluter minus reads, spans from the least "
    "to the most that the two 95% intervals allow. The polluter is gentler if some difference lies wholly "
    "above zero and its middle exceeds the tolerance (a share of L2), and harsher in the mirrored case. It "
    "is the same if every difference has its middle within the tolerance of zero and is no wider than twice "
    "the tolerance. It is inconclusive if it is both gentler and harsher, none of the three, or no blob is scored."
)
_GRID = {
    "blobs": [0.125, 0.25, 0.5],
    "levels": [*(step / 20 for step in range(21)), 1.5, 2, 4],
    "repeats": 10,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": survival.CPU | {"blobs": [0.26, 0.5], "arms": [UNPROTECTED, WRITES], "tolerance": 0.1},
    "cuda": survival.CUDA
    | _GRID
    | {"arms": [UNPROTECTED, WRITES, SHARED_READS, EVICT_FIRST], "low_confidence": [], "tolerance": 0.1},
}


def _fault(protocol: Protocol) -> str | None:
    alone = "arms needs a polluter to compare with unprotected" if len(protocol.arms) < 2 else None
    return survival.fault(protocol, _DEFAULTS[protocol.device]["arms"]) or alone


def _outcome(every: list["SurvivalCurve"], arm: str, tolerance: float) -> str:
    curves, plain = ([curve for curve in every if curve.arm == one] for one in (arm, UNPROTECTED))
    spans = [
        (
            one.interval_bytes[0] - (reads.interval_bytes[1] or inf),
            (one.interval_bytes[1] or inf) - reads.interval_bytes[0],
        )
        for one, reads in zip(curves, plain, strict=True)
        if not (one.low_confidence or reads.low_confidence)
    ]
    gentler = any(low > 0 and low + high > 2 * tolerance for low, high in spans)
    harsher = any(high < 0 and low + high < -2 * tolerance for low, high in spans)
    if gentler != harsher:
        return "gentler" if gentler else "harsher"
    same = all(high - low <= 2 * tolerance and abs(low + high) <= 2 * tolerance for low, high in spans)
    return "same" if spans and same else INCONCLUSIVE


def judge(protocol: Protocol, curves: list["SurvivalCurve"], l2_bytes: int) -> tuple[Judgement, ...]:
    arms, tolerance = (
        (arm for arm in protocol.arms if arm != UNPROTECTED),
        (protocol.tolerance or 0) * l2_bytes,
    )
    return tuple(Judgement(arm, _outcome(curves, arm, tolerance)) for arm in arms)


EXPERIMENT = Experiment(_DEFAULTS, _fault, RULE, wordings=("d4d45b22081ebf5c",))
