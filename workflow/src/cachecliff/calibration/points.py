"""Single measured steps: one request on an idle server, or one bare forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cachecliff.calibration.least_squares import Observation, Predictor, one_step
from cachecliff.calibration.records import Prediction
from cachecliff.files import six_digits
from cachecliff.hardware.calibration import Constants
from cachecliff.hardware.specs import Tier
from cachecliff.serving.server import Server
from cachecliff.serving.step_time import decode_sums, prefill_sums

Route = Literal["recompute", "cpu_load", "decode"]
_HOST = Tier.parse({"kind": "ddr", "capacity": 0}, "")


@dataclass(frozen=True, eq=False)
class Point:
    """A set-up is a model, its GPUs and an engine. `place` says where the time was read."""

    server: Server
    engine: str
    place: str
    path: Route
    prompt_tokens: int
    observation: Observation

    @property
    def setup(self) -> str:
        return ", ".join(filter(None, (self.server.title, self.engine)))


def request_point(
    server: Server, engine: str, place: str, path: Route, prompt_tokens: int, ttft_s: float
) -> Point:
    cached = prompt_tokens - 1 if path == "cpu_load" else 0
    seen = one_step(server.work, prefill_sums(server.work, prompt_tokens, cached), ttft_s)
    seen = replace(_loading(seen, server, cached), delay="request")
    return Point(server, engine, place, path, prompt_tokens, seen)


def decode_point(
    server: Server, engine: str, place: str, batch: int, context_tokens: int, seconds: float
) -> Point:
    seen = one_step(server.work, decode_sums(server.work, batch, context_tokens), seconds)
    return Point(server, engine, place, "decode", context_tokens, seen)


def pass_point(
    server: Server, place: str, new_tokens: int, cached_tokens: int, loaded: bool, seconds: float
) -> Point:
    """A prefill that the probe replays as one CUDA graph, so that no kernel waits to be launched."""
    work, prompt = replace(server.work, graph_tokens=np.inf), new_tokens + cached_tokens
    seen = _loading(
        one_step(work, prefill_sums(work, prompt, cached_tokens), seconds), server, loaded * cached_tokens
    )
    return Point(server, "probe", place, "cpu_load" if loaded else "recompute", prompt, seen)


def _loading(seen: Observation, server: Server, tokens: int) -> Observation:
    if not tokens:
        return seen
    from_tier_s = server.storage.load_bytes(tokens) / _HOST.bandwidth_bytes_per_s
    over_link_s = server.storage.link_bytes(tokens) / server.gpu.host_link_bytes_per_s
    return replace(seen, nominal_load_s=float(max(from_tier_s, over_link_s)), rest_s=_HOST.latency_s)


def predicted_s(points: Sequence[Point], constants: Constants) -> list[float]:
    return list(Predictor([point.observation for point in points])(constants).tolist()) if points else []


def predictions(
    points: Sequence[Point], constants: Constants, held_out: Constants | None = None
) -> list[Prediction]:
    unseen = predicted_s(points, held_out) if held_out else [0.0] * len(points)
    return [
        Prediction(
            point.setup,
            point.path,
            point.prompt_tokens,
            six_digits(point.observation.measured_s),
            six_digits(ours),
            six_digits(out) or None,
        )
        for point, ours, out in zip(points, predicted_s(points, constants), unseen, strict=True)
    ]


def mean_error(table: Sequence[Prediction]) -> float:
    return float(np.mean([abs(row.predicted_s / row.measured_s - 1) for row in table]))
