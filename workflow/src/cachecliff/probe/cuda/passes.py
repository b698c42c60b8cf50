"""Timing the cases. A pass is replayed as one CUDA graph, so it is the GPU's time and none of Python's."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from cachecliff.errors import InputError
from cachecliff.probe.cuda.campaign import inspect_card
from cachecliff.probe.cuda.model import (
    KERNELS,
    Kernel,
    Model,
    attend,
    attention_error,
    normal,
)
from cachecliff.probe.experiments.step_times import MODELS, StepRow, StepTimes, cases
from cachecliff.probe.measurement import Stored, evidence_of
from cachecliff.probe.protocol import Protocol

# Far more than any cache on the way holds, and little enough for a job with a few GB of memory.
HOST_BYTES = 2**30
MAX_ATTENTION_ERROR = 0.02
Work = Callable[[], object]


def run(protocol: Protocol) -> Stored:
    card, device = inspect_card(protocol)
    if not torch.cuda.is_available():
        raise InputError(
            f"PyTorch {torch.__version__} cannot use the {card.name}. Install a build for its driver."
        )
    torch.manual_seed(protocol.seed)
    with torch.inference_mode():
        rows = tuple(Timer(protocol).rows())
    times = StepTimes(card.name, str(torch.__version__), torch.backends.cudnn.version(), rows)
    return Stored(
        evidence_of(device), None, protocol, device, times.why_inconclusive(protocol), step_times=times
    )


class Timer:
    def __init__(self, protocol: Protocol) -> None:
        self._protocol, self._deadline_s = protocol, time.monotonic() + (protocol.time_limit_s or 0)
        self._host = torch.empty(HOST_BYTES // 2, dtype=torch.bfloat16, pin_memory=True)
        self._host.copy_(normal(len(self._host)))
        self._kernels: list[Kernel] = []
        self._model: Model | None = None

    def rows(self) -> Iterator[StepRow]:
        for name, kernel in KERNELS.items():
            yield self._guarded(partial(self._admit, kernel), StepRow(f"check of {name} attention"))
        for memory, way, power in product(
            ("pinned", "pageable"), ("to_gpu", "to_host"), (15, 17, 19, 21, 23, 25, 28)
        ):
            chunks = min(1024, HOST_BYTES >> power) >> (0 if memory == "pinned" else 2)
            yield self._guarded(
                self._copy, StepRow("copy", memory=memory, way=way, chunk_bytes=2**power, chunks=chunks)
            )
        for case in cases(self._protocol):
            yield self._guarded(self._pass, case)

    def _guarded(self, measure: Callable[[StepRow], StepRow], case: StepRow) -> StepRow:
        if time.monotonic() > self._deadline_s:
            return replace(case, error="the time limit was reached")
        try:
            torch.cuda.empty_cache()
            return measure(case)
        except Exception as error:
            # One case that does not fit or compile must not cost the others.
            return replace(case, error=f"{type(error).__name__}: {' '.join(str(error).split())[:160]}")

    def _admit(self, kernel: Kernel, case: StepRow) -> StepRow:
        """Use an attention kernel only if this PyTorch has it, and it gives the right answer."""
        if not (error := attention_error(kernel)) <= MAX_ATTENTION_ERROR:
            return replace(case, error=f"its relative error is {error:.3g}")
        self._kernels.append(kernel)
        return replace(case, relative_error=error)

    def _event_ms(self, work: Work, enough_ms: float) -> tuple[float, ...]:
        """Three timed runs or more, after an untimed one."""
        work()
        times: list[float] = []
        while len(times) < 3 or (sum(times) < enough_ms and len(times) < self._protocol.repeats):
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            work()
            stop.record()
            stop.synchronize()
            times.append(round(start.elapsed_time(stop), 4))
        return tuple(times)

    def _graph_ms(self, work: Work, enough_ms: float = 250) -> tuple[float, ...]:
        # A capture that fails spoils every later one, so find out first whether the work waits for the GPU.
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return self._event_ms(graph.replay, enough_ms)

    def _copy(self, case: StepRow) -> StepRow:
        size, count = case.chunk_bytes or 0, case.chunks or 0
        host = self._host.view(torch.uint8)[: size * count]
        if case.memory == "pageable":
            host = torch.empty(len(host), dtype=torch.uint8).copy_(host)
        ends = host.to("cuda").split(size), host.split(size)
        pairs = list(zip(*(ends if case.way == "to_gpu" else ends[::-1]), strict=True))
        return replace(
            case, ms=self._event_ms(lambda: [to.copy_(of, non_blocking=True) for to, of in pairs], 50)
        )

    def _fastest(self, attention: Callable[[Kernel], Tensor]) -> Kernel:
        """The better kernel for this shape, as an engine would choose it."""
        costs: dict[Kernel, float] = {}
        for kernel in self._kernels:
            with suppress(RuntimeError):
                costs[kernel] = min(self._graph_ms(partial(attention, kernel), 5))
        if not costs:
            raise RuntimeError("no attention kernel takes this shape")
        return min(costs, key=costs.__getitem__)

    def _pass(self, case: StepRow) -> StepRow:
        shape, decoding = MODELS[case.model or ""], case.kind == "decode"
        if self._model is None or self._model.shape != shape:
            # The last model's weights must go first.
            self._model = None
            self._model = Model(shape)
        model, batch = self._model, case.batch or 1
        tokens, held = case.new_tokens or batch, case.cached_tokens or case.context_tokens or 0
        cached = normal(shape.layers, 2, batch, shape.kv_heads, held, shape.head_size)
        x = normal(tokens, shape.hidden)
        qkv = [
            normal(tokens, heads, shape.head_size) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        ]
        kernel = self._fastest(lambda one: attend(one, qkv[0], qkv[1], qkv[2], cached[0], decoding))

        def forward(ready: list[torch.cuda.Event] | None = None) -> Tensor:
            def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                if ready:
                    torch.cuda.current_stream().wait_event(ready[layer])
                return attend(kernel, q, k, v, cached[layer], decoding)

            return model.forward(x, held, batch, attention)

        if case.kind != "load":
            return replace(case, ms=self._graph_ms(forward))
        size, side = cached[0].numel(), torch.cuda.Stream()

        def load(layer: int) -> None:
            start = layer % (len(self._host) // size) * size
            cached[layer].view(-1).copy_(self._host[start : start + size], non_blocking=True)

        def serial() -> None:
            for layer in range(shape.layers):
                load(layer)
            forward()

        def layerwise() -> None:
            side.wait_stream(torch.cuda.current_stream())
            ready = []
            with torch.cuda.stream(side):
                for layer in range(shape.layers):
                    load(layer)
                    ready.append(side.record_event())
            forward(ready)

        return replace(case, serial=self._graph_ms(serial), layerwise=self._graph_ms(layerwise))
