"""`headroom`."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cachecliff import settings
from cachecliff.api.logs import Log, read_log, without_reading
from cachecliff.report.headroom.replay import replay_assumptions, replay_warnings
from cachecliff.reuse.controls import Replay
from cachecliff.reuse.offload import Offload, offload_of
from cachecliff.reuse.sweeps import ControlPoint, CurvePoint, control_points, curve_points
from cachecliff.traces import Trace

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, repr=False, kw_only=True)
class Headroom(Offload):
    """`trace` is what was replayed, with the controls applied."""

    warnings: tuple[str, ...]
    trace: Trace = field(repr=False, compare=False)

    def __repr__(self) -> str:
        counts = "".join(
            f",\n  {name}=(gpu_hit_rate={count.gpu_hit_rate:.4f}, ceiling={count.ceiling:.4f}, "
            f"headroom_pp={count.headroom_pp:.3f})"
            for name, count in (("engine", self.engine), ("flat", self.flat))
        )
        return (
            f"Headroom(requests={self.requests:_}, gpu_blocks={self.gpu_blocks:_}, "
            f"block_tokens={self.block_tokens}, evidence={self.evidence}{counts})"
        )

    @cached_property
    def controls(self) -> list[ControlPoint]:
        """The headroom with one control changed at a time. This replays the log some twenty times."""
        return control_points(self.trace, self.gpu_blocks * self.block_tokens)

    @cached_property
    def curve_points(self) -> list[CurvePoint]:
        return curve_points(self)

    def as_dict(self) -> dict[str, Any]:
        """What `cachecliff headroom --json` prints: all but the curves."""
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        nested = {name: asdict(value) for name, value in plain.items() if is_dataclass(value)}  # type: ignore[arg-type]
        sources = {"sources": list(map(asdict, self.sources))}
        return {"format": "cachecliff.headroom", "version": 1} | plain | nested | sources

    def to_frame(self) -> "DataFrame":
        """Both hit rates at every capacity, up to where the curves are level."""
        from pandas import DataFrame

        blocks = np.arange(max(self.engine_curve.level_blocks, self.flat_curve.level_blocks) + 1)
        rates = {
            f"{name}_hit_rate": curve.hits_in(blocks) / curve.total
            for name, curve in (("engine", self.engine_curve), ("flat", self.flat_curve))
        }
        return DataFrame({"capacity_tokens": blocks * self.block_tokens} | rates)


def headroom(trace: Log, **keys: Any) -> Headroom:
    """The most that offload could add to the hit rate of a log. Each keyword is the flag of its name."""
    replay = settings.build(Replay, without_reading(keys))
    trace = replay.of(read_log(trace, keys, Replay, lengths_only=False))
    counts = offload_of(trace, replay)
    counts = replace(counts, assumptions=(*trace.assumptions, *replay_assumptions(trace, replay.warmup)))
    return Headroom(**vars(counts), warnings=replay_warnings(trace, counts.oversized), trace=trace)
