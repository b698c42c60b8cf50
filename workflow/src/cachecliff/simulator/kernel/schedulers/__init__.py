"""Each engine's rules for who computes how many tokens in its next step."""

from collections.abc import Callable
from dataclasses import dataclass

from cachecliff.simulator.kernel.caches.holds import PagedEngine, PagedRequest
from cachecliff.simulator.kernel.caches.radix import RadixEngine, RadixRequest
from cachecliff.simulator.kernel.schedulers import sglang, vllm
from cachecliff.simulator.kernel.state import Engine, Request, Scheduler, Setup


@dataclass(frozen=True)
class Rules:
    request: type[Request]
    engine: type[Engine]
    """Like `request`, the record with the fields that the scheduler and its cache add."""
    start: Callable[[Setup], tuple[Scheduler, object]]
    """Gives `Sim.scheduler` and `Sim.memory`."""


_VLLM = Rules(PagedRequest, PagedEngine, vllm.start)
SCHEDULERS = {"vllm": _VLLM, "ideal": _VLLM, "sglang": Rules(RadixRequest, RadixEngine, sglang.start)}
