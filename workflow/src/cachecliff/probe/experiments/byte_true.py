"""The byte-true check: does the timed whole read agree with a profiler's count of the bytes from DRAM?"""

import shutil
from typing import TYPE_CHECKING

from cachecliff.probe.experiments import INCONCLUSIVE, Experiment, survival
from cachecliff.probe.protocol import UNPROTECTED, Protocol

if TYPE_CHECKING:
    from cachecliff.probe.curves import SurvivalCurve

RULE = (
    "Byte-true survival is 1 minus the consumer's DRAM bytes read over the blob's bytes, the median "
    "over repeats. If the smallest blob's is under 0.5 with no pollution, the profiler disturbs the "
    "cache and the test is inconclusive. Otherwise the whole-read estimator agrees if, with both "
    "normalised at zero pollution, it is within the tolerance of byte-true survival at every level "
    "of every scored blob, and disagrees if not. A blob is scored unless it was declared "
    "low-confidence or under 0.1 of it survives unpolluted. With none scored, it is inconclusive."
)


def outcome(protocol: Protocol, curves: list["SurvivalCurve"], noisy: bool) -> str:
    if noisy or not (control := curves[0].byte_true) or control.absolute[0] < 0.5:
        return INCONCLUSIVE
    gaps = [
        abs(counted - timed)
        for curve in curves
        if curve.blob not in protocol.low_confidence and curve.byte_true and curve.whole_read
        for counted, timed in zip(curve.byte_true.normalised, curve.whole_read.normalised, strict=True)
    ]
    if not gaps:
        return INCONCLUSIVE
    return "agrees" if max(gaps) <= (protocol.tolerance or 0) else "disagrees"


EXPERIMENT = Experiment(
    defaults={"cuda": survival.CUDA | {"arms": [UNPROTECTED], "repeats": 10, "tolerance": 0.1}},
    fault=lambda protocol: survival.fault(protocol, (UNPROTECTED,)),
    rule=RULE,
    wordings=("25dd9fff68ea5466",),
    lacks=lambda: None if shutil.which("ncu") else "Nsight Compute. Put ncu on the PATH",
)
