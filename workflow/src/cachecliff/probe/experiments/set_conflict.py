"""The set-conflict probe: is protection a partition of each set's ways, or one quota for the whole cache?"""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from cachecliff.probe.experiments import INCONCLUSIVE, Experiment, Judgement, survival
from cachecliff.probe.protocol import PROTECTED, Protocol

RULE = (
    "For each repeat, reduce the pool from one SM to a minimal set of W lines that evicts a target "
    "line in a majority of tries, and gather 4W lines of that set. At each set-aside, mark 1 to W of "
    "them persisting, read the others, and call the most that survive the cap. It is a way partition "
    "if, at every set-aside, the median cap is within the tolerance (in lines) of W times the "
    "granted set-aside over L2. It is a global quota if every median cap is at least W minus the "
    "tolerance. It is inconclusive if both or neither hold, or if the sets are not found in time."
)
WAY_PARTITION, GLOBAL_QUOTA = "way-partition", "global-quota"

Tries = tuple[tuple[int, ...], ...]
"""For each try, the cycles of each timed line."""


@dataclass(frozen=True)
class ConflictSet:
    """One repeat. A marked line survived if it came in under `threshold_cycles`.

    `unmarked` is the control: the cycles of the W lines after the same reads, with nothing persisting.
    `marked[i][m - 1]` has the cycles of m persisting lines at the protocol's set-aside i.
    """

    threshold_cycles: int
    unmarked: Tries
    marked: tuple[tuple[Tries, ...], ...]

    @property
    def ways(self) -> int:
        return len(self.unmarked[0]) if self.unmarked else 0

    def survivors(self, tries: Tries) -> float:
        return median(sum(cycles < self.threshold_cycles for cycles in row) for row in tries)

    def cap(self, set_aside: int) -> float:
        return max(map(self.survivors, self.marked[set_aside]))


@dataclass(frozen=True)
class Scatter:
    """A blob of `load` times the smallest set-aside. Each histogram counts its lines by latency, over all tries.

    `flushed` was written with protection and timed after a flush. The references had no protection.
    """

    load: float
    scattered: bool
    written: tuple[int, ...]
    flushed: tuple[int, ...]
    unprotected: tuple[int, ...]

    @property
    def kept(self) -> float | None:
        """The share that outlives the flush, or None if no latency tells the two references apart."""
        parts = self.written, self.flushed, self.unprotected
        under = [
            [sum(part[:edge]) / (sum(part) or 1) for part in parts] for edge in range(len(self.written) + 1)
        ]
        hit, flushed, miss = max(under, key=lambda shares: shares[0] - shares[2])
        return min((flushed - miss) / (hit - miss), 1) if hit - miss >= 0.5 else None


@dataclass(frozen=True)
class SetConflict:
    """`granted_bytes` answers the protocol's set-asides, and `steps_bytes` is every size that can be granted.

    `given_up` has the reason for each target line whose set was not found.
    """

    sm: int
    granted_bytes: tuple[int, ...]
    steps_bytes: tuple[int, ...]
    scatter: tuple[Scatter, ...]
    sets: tuple[ConflictSet, ...]
    given_up: tuple[str, ...]

    @property
    def ways(self) -> float:
        return median(one.ways for one in self.sets)

    @property
    def caps(self) -> tuple[float, ...]:
        return tuple(median(one.cap(index) for one in self.sets) for index in range(len(self.granted_bytes)))

    def fits(self, protocol: Protocol) -> bool:
        """Whether it holds every try that the protocol calls for, and no more."""
        asides, tries = len(protocol.set_asides), protocol.tries

        def whole(one: ConflictSet) -> bool:
            shape = [[[len(row) for row in rows] for rows in each] for each in one.marked]
            due = [[count] * tries for count in range(1, one.ways + 1)]
            return one.ways > 0 and shape == [due] * asides and list(map(len, one.unmarked)) == due[-1]

        counted = len(self.granted_bytes) == asides and len(self.sets) <= protocol.repeats
        return counted and all(map(whole, self.sets)) and all(len(one.written) <= 256 for one in self.scatter)

    def why_inconclusive(self, protocol: Protocol) -> str | None:
        found = sum(one.survivors(one.unmarked) == 0 for one in self.sets)
        if found == protocol.repeats:
            return None
        last = f" (the last search ended because {self.given_up[-1]})" if self.given_up else ""
        return f"{found} of {protocol.repeats} cache sets were found{last}"


def _one_of(partition: bool, quota: bool) -> str:
    return INCONCLUSIVE if partition == quota else WAY_PARTITION if partition else GLOBAL_QUOTA


def _sealed_rule(found: SetConflict, l2_bytes: int, tolerance: float) -> str:
    ways, caps = found.ways, found.caps
    shares = (granted / l2_bytes for granted in found.granted_bytes)
    return _one_of(
        all(abs(cap - ways * share) <= tolerance for cap, share in zip(caps, shares, strict=True)),
        all(cap >= ways - tolerance for cap in caps),
    )


def _by_scatter(rows: tuple[Scatter, ...]) -> str:
    """A cap in each set loses a tenth or more of a scattered blob that it keeps when dense. A quota keeps both."""
    kept = {(row.load, row.scattered): share for row in rows if (share := row.kept) is not None}
    gaps = [
        kept[load, False] - kept[load, True]
        for load, _ in kept
        if {(load, False), (load, True)} <= kept.keys()
    ]
    return _one_of(max(gaps, default=0) >= 0.08, min(kept.get((1, False), 0), kept.get((1, True), 0)) >= 0.95)


def _by_steps(found: SetConflict, l2_bytes: int) -> str:
    """Whole ways come in steps of L2 over W. Far finer steps cannot be ways."""
    if not found.sets or len(found.steps_bytes) < 3:
        return INCONCLUSIVE
    step_ways = median(high - low for low, high in pairwise(found.steps_bytes)) * found.ways / l2_bytes
    return _one_of(abs(step_ways - 1) <= 0.1, step_ways <= 0.25)


def judge(protocol: Protocol, found: SetConflict | None, l2_bytes: int) -> tuple[Judgement, ...]:
    """The sealed rule, and then two second opinions that no seal covers."""
    if found is None or not l2_bytes:
        return (Judgement("protection", INCONCLUSIVE),)
    tolerance = protocol.tolerance or 0
    sealed = INCONCLUSIVE if found.why_inconclusive(protocol) else _sealed_rule(found, l2_bytes, tolerance)
    return (
        Judgement("protection", sealed),
        Judgement("scatter", _by_scatter(found.scatter)),
        Judgement("set-aside-steps", _by_steps(found, l2_bytes)),
    )


_OWN = {"repeats": 10, "tries": 7, "set_asides": [0.125, 0.25, 0.5], "pool": 3.0, "time_limit_s": 240}
EXPERIMENT = Experiment(
    # The released seals hold a survival grid too, which this experiment never reads.
    defaults={"cuda": survival.CUDA | {"arms": [PROTECTED], "tolerance": 1.0} | _OWN},
    fault=lambda protocol: None if protocol.set_asides else "set_asides is empty; give a share of the L2",
    rule=RULE,
    wordings=("fe248f4a107be9e9",),
)
