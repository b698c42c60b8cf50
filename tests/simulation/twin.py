"""A slow, obvious simulator, with a block object for every block and a free queue as vLLM has it."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from math import ceil, inf

import numpy as np


@dataclass(eq=False)
class Block:
    name: object = None
    users: int = 0


@dataclass(eq=False)
class Request:
    index: int
    ids: list
    prompt: int
    outputs: int
    sampled: int = 0
    computed: int = 0
    blocks: list = field(default_factory=list)
    arrival_s: float = np.nan
    first_token_s: float = np.nan
    finish_s: float = np.nan
    cached_tokens: int = 0
    preemptions: int = 0
    replica: int = -1
    flying: tuple = (0.0, 0, 0)
    """The end of its latest step, and that step's tokens and outputs."""

    @property
    def length(self):
        return self.prompt + self.sampled

    def name(self, block):
        return self.ids[block] if block < len(self.ids) else (self.index, block)


class Engine:
    def __init__(self, deployment, size):
        self.deployment, self.size = deployment, size
        self.free = OrderedDict.fromkeys(Block() for _ in range(deployment.gpu_blocks - 1))
        self.named = {}
        self.waiting, self.running, self.under_way = deque(), [], deque()
        self.outstanding, self.wake_s = set(), inf

    def release(self, request):
        for block in reversed(request.blocks):
            block.users -= 1
            if not block.users:
                self.free[block] = None
                self.free.move_to_end(block, last=block.name is not None)
        request.blocks, request.computed = [], 0

    def allocate(self, request, tokens, now_s):
        end = request.computed + tokens
        needed = ceil(end / self.size) - len(request.blocks)
        if needed > len(self.free):
            return False
        for _ in range(needed):
            block, _ = self.free.popitem(last=False)
            if block.name is not None:
                self.named[block.name].remove(block)
            block.name, block.users = None, 1
            request.blocks.append(block)
        self.hash(request, min(end, request.length - request.flying[2] * (request.flying[0] > now_s)))
        return True

    def hash(self, request, tokens):
        for place, block in enumerate(request.blocks[: tokens // self.size]):
            if block.name is None and self.deployment.prefix_caching:
                block.name = request.name(place)
                self.named.setdefault(block.name, []).append(block)

    def admit(self, request):
        hits = []
        while len(hits) < (request.length - 1) // self.size and self.named.get(request.name(len(hits))):
            hits.append(self.named[request.name(len(hits))][0])
        if ceil(request.length / self.size) - sum(block.users > 0 for block in hits) > len(self.free):
            return False
        for block in hits:
            self.free.pop(block, None)
            block.users += 1
        request.blocks, request.computed = hits, len(hits) * self.size
        if not request.preemptions:
            request.cached_tokens = request.computed
        return True

    def schedule(self, now_s):
        batch, budget, preempted = {}, self.deployment.max_num_batched_tokens, False
        for request in list(self.running):
            if not budget or request not in self.running:
                break
            if request.sampled == request.outputs:
                continue
            tokens = min(request.length - request.computed, budget)
            while request in self.running and not self.allocate(request, tokens, now_s):
                last, preempted = self.running.pop(), True
                self.release(last)
                last.preemptions += 1
                if last.sampled < last.outputs:
                    self.waiting.appendleft(last)
            if request in self.running:
                batch[request], budget = tokens, budget - tokens
        while self.waiting and budget and not preempted and len(self.running) < self.deployment.max_num_seqs:
            if not self.admit(request := self.waiting[0]):
                break
            self.running.append(self.waiting.popleft())
            batch[request] = min(request.length - request.computed, budget)
            budget -= batch[request]
            assert self.allocate(request, batch[request], now_s)
        return batch

    def seconds(self, batch):
        step, sums = self.deployment.step_time, np.zeros(9)
        clip = step.clip_tokens
        for request, new in batch.items():
            end = request.computed + new
            if new == 1 and end > request.prompt:
                sums += [0, 0, 0, 0, 1, end, 0, 0, min(end, clip)]
            else:
                near = sum(min(position - 0.5, clip) for position in range(end - new + 1, end + 1))
                read = min(end, clip + new - 1) if clip else 0
                sums += [1, new, new * (end - new / 2), end, 0, 0, near, read, 0]
        return float(step.seconds(sums))

    def retire(self, now_s):
        while self.under_way and self.under_way[0] <= now_s:
            self.under_way.popleft()
        for request in self.running:
            self.hash(request, request.computed - request.flying[1] * (request.flying[0] > now_s))
        for request in [one for one in self.running if one.finish_s <= now_s]:
            self.running.remove(request)
            self.release(request)

    def turn(self, now_s):
        """Keep one step under way, or two if asynchronous. Gives the requests whose last step it scheduled."""
        self.retire(now_s)
        finished = []
        while len(self.under_way) < (2 if self.deployment.scheduling == "async" else 1):
            if not (batch := self.schedule(now_s)):
                break
            end_s = max([now_s, *self.under_way]) + self.seconds(batch)
            self.under_way.append(end_s)
            for request, new in batch.items():
                request.computed += new
                request.flying = (end_s, new, request.computed == request.length)
                if request.computed == request.length:
                    request.sampled += 1
                    if request.sampled == 1:
                        request.first_token_s = end_s
                    if request.sampled == request.outputs:
                        request.finish_s = end_s
                        finished.append(request)
        self.wake_s = self.under_way[0] if self.under_way else inf
        return finished


def simulate(deployment, workload):
    """The requests in order of arrival. It knows round-robin and least-load, open loads and `concurrency`."""
    trace, step, size = workload.trace, deployment.step_time, workload.trace.block_tokens
    requests = [
        Request(
            index, trace.blocks[trace.offsets[index] : trace.offsets[index + 1]].tolist(), prompt, outputs
        )
        for index, (prompt, outputs) in enumerate(
            zip(trace.prompt_tokens, workload.output_tokens, strict=True)
        )
    ]
    engines = [Engine(deployment, size) for _ in range(deployment.replicas)]
    unsent, routed = deque(requests), 0
    # An event is a time and the request that reaches its queue then, or -1 to send the next one.
    events = [(time_s, -1) for time_s in ([0.0] * workload.clients or workload.starts_s)]
    while events or any(engine.wake_s < inf for engine in engines):
        engine = min(engines, key=lambda one: one.wake_s)
        if not events or engine.wake_s < min(events)[0]:
            events += [(one.finish_s, -1) for one in engine.turn(engine.wake_s) if workload.clients]
            continue
        now_s, index = min(events)
        events.remove((now_s, index))
        if index >= 0:
            engine = engines[requests[index].replica]
            engine.waiting.append(requests[index])
            engine.wake_s = engine.wake_s if engine.under_way else now_s
        elif unsent:
            request = unsent.popleft()
            request.arrival_s = now_s
            if ceil((request.prompt + request.outputs - 1) / size) >= deployment.gpu_blocks:
                events += [(now_s, -1)] * bool(workload.clients)
                continue
            for engine in engines:
                engine.outstanding -= {one for one in engine.outstanding if one.finish_s <= now_s}
            order = [(routed + turn) % len(engines) for turn in range(len(engines))]
            routed += 1
            if deployment.routing == "least-load":
                order.sort(key=lambda replica: len(engines[replica].outstanding))
            request.replica = order[0]
            engines[request.replica].outstanding.add(request)
            events.append(
                (now_s + step.request_delay_s + step.prompt_token_delay_s * request.prompt, request.index)
            )
    return requests
