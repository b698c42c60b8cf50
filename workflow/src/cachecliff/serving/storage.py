"""What an engine keeps of a model's KV, in HBM and in a tier. docs/sizing.md cites its source for each rule."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cachecliff.errors import unknown_name
from cachecliff.models.architecture import Architecture, Attention, Numbers

ENGINES = ("vllm", "sglang", "ideal")
NODE_GPUS = 8
VLLM_BLOCK_TOKENS = 64
COMPRESSED_BLOCK_TOKENS = 256
SGLANG_STATE_TOKENS = 64
SGLANG_WINDOW_SHARE = 0.8
SGLANG_COMPRESSED_WINDOW_SHARE = 0.1


def engine_named(name: object) -> str:
    if (engine := str(name).strip().lower()) not in ENGINES:
        raise unknown_name("engine", str(name), ENGINES)
    return engine


def copies_of(group: Attention, tp: int) -> int:
    """The GPUs of a rank that hold each of this group's heads."""
    return max(1, tp // group.kv_heads)


@dataclass(frozen=True)
class LayerGroup:
    """The layers that a sequence needs alike. Bytes are for a token, or for one snapshot of a state."""

    kind: Literal["full", "window", "state"]
    reach_tokens: int
    """A window's length. Zero for the other kinds."""
    hbm_bytes: float
    tier_bytes: float

    def units(self, tokens: Numbers) -> Numbers:
        """The tokens or snapshots that it takes to resume a prefix of this length."""
        if self.kind == "state":
            return np.minimum(tokens, 1.0)
        return np.minimum(tokens, self.reach_tokens) if self.kind == "window" else tokens


@dataclass(frozen=True)
class Storage:
    """Bytes are summed over the `tp` GPUs of one rank, with their copies and padding."""

    tp: int
    lanes: tuple[LayerGroup, ...]
    """The first is `full`, and may be of no bytes."""
    block_tokens: int
    hit_tokens: int
    """A hit is a multiple of this. It is 1 where only the usual block limits a hit."""
    hbm_copies: int
    tier_copies: int
    checkpoints: bool
    """Windows and states are kept only where a prompt ends or two prompts part, and a hit must end there."""
    spare_bytes_per_token: float
    """What a cached token takes of the window layers, in an engine that does not keep just checkpoints."""
    split_pool: bool
    """The window layers have a fixed share of HBM, which a long sequence cannot use for its other layers."""
    running_snapshots: int

    @property
    def hbm_bytes_per_token(self) -> float:
        """What a cached token takes. A model with only window layers is counted inside its window."""
        return self.lanes[0].hbm_bytes + self.spare_bytes_per_token or self.lanes[1].hbm_bytes

    @property
    def tier_bytes_per_token(self) -> float:
        return self.hbm_bytes_per_token * self.tier_copies / self.hbm_copies

    def _resume_bytes(self, tokens: Numbers, snapshots: int = 1) -> Numbers:
        total: Numbers = 0.0
        for lane in self.lanes:
            total = total + lane.units(tokens) * (lane.hbm_bytes * (snapshots if lane.kind == "state" else 1))
        return total

    def cached_bytes(self, tokens: Numbers) -> Numbers:
        """What a cached prefix takes in HBM or in a tier, for each copy there."""
        if self.spare_bytes_per_token:
            return tokens * (self.hbm_bytes_per_token / self.hbm_copies)
        return self._resume_bytes(tokens) / self.hbm_copies

    def running_bytes(self, tokens: Numbers) -> Numbers:
        """The HBM that a running sequence pins."""
        if self.split_pool:
            return tokens * self.hbm_bytes_per_token
        return self._resume_bytes(tokens, self.running_snapshots)

    def load_bytes(self, tokens: Numbers) -> Numbers:
        """Read from a tier to resume a prefix."""
        return self._resume_bytes(tokens) * (self.tier_copies / self.hbm_copies)

    def link_bytes(self, tokens: Numbers) -> Numbers:
        """What such a load sends over one GPU's host link."""
        return self._resume_bytes(tokens) / self.tp

    def hit(self, tokens: float) -> float:
        """How much of a cached prefix the engine can use."""
        return tokens // self.hit_tokens * self.hit_tokens


def _vllm_layout(
    model: Architecture, sizes: list[float], state_bytes: float
) -> tuple[list[float], float, int]:
    """Pad the groups' bytes for a token, and the state's, to vLLM's one size of page. Also gives the block.

    Every block of its pool spans the same number of layers, so each kind of layer is padded to a multiple of it.
    """
    own = [(group, size) for group, size in zip(model.attention, sizes, strict=True) if size]
    layers = Counter[int]()
    for group, _ in own:
        layers[group.span_tokens * (group.kind == "window")] += group.layers * (group.kind != "indexer")
    counts = [*layers.values(), *([model.recurrent.layers] if model.recurrent else [])]
    if len(counts) == 1:
        return sizes, state_bytes, VLLM_BLOCK_TOKENS
    span = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    layer_bytes = [size / group.layers for group, size in own if group.kind != "indexer"]
    page, block_tokens = max(layer_bytes), VLLM_BLOCK_TOKENS
    # A layer with a smaller page gets a longer block if that fills the page, and padding if not.
    block_tokens *= math.lcm(*(round(page / size) for size in layer_bytes if not page % size))

    def padded(group: Attention, size: float) -> float:
        if not size or group.kind == "indexer":
            return size
        count, each = layers[group.span_tokens * (group.kind == "window")], size / group.layers
        return (page if page % each else each) * group.layers * span * math.ceil(count / span) / count

    if recurrent := model.recurrent:
        step = 128 if own[0][0].latent else VLLM_BLOCK_TOKENS
        block_tokens = step * math.ceil(state_bytes / recurrent.layers / page / step)
        state_bytes = block_tokens * page * span * math.ceil(recurrent.layers / span)
    return list(map(padded, model.attention, sizes)), state_bytes, block_tokens


def storage_of(model: Architecture, engine: str, tp: int, kv_dtype: str) -> Storage:
    groups, recurrent = model.attention, model.recurrent
    sizes = [group.bytes_per_token(kv_dtype) * copies_of(group, tp) for group in groups]
    state_bytes = float(model.state_bytes + model.compressor_bytes * tp)
    windowed, compressed = bool(model.window_layers), any(group.kind == "compressed" for group in groups)
    # The sparse kernels fix the page: 64 tokens for latent attention, and 128 for grouped.
    sparse_tokens = max(
        (64 if group.latent else 128 for group in groups if group.kind == "sparse"), default=1
    )
    rebuilt = engine == "vllm" and any(group.rebuilt for group in groups)
    hbm_copies = tier_copies = max(1, tp // model.kv_heads)
    block_tokens = hit_tokens = 1
    if engine == "ideal":
        tier_copies = 1
    elif rebuilt:
        block_tokens = VLLM_BLOCK_TOKENS
    elif compressed:
        block_tokens = hit_tokens = COMPRESSED_BLOCK_TOKENS
    elif engine == "vllm":
        sizes, state_bytes, block_tokens = _vllm_layout(model, sizes, state_bytes)
        block_tokens = max(block_tokens, sparse_tokens)
        hit_tokens = block_tokens if block_tokens > VLLM_BLOCK_TOKENS or recurrent else 1
    else:
        block_tokens = sparse_tokens
        if recurrent:
            state_bytes, hit_tokens = recurrent.layers * recurrent.sglang_state_bytes, SGLANG_STATE_TOKENS
    if engine == "vllm" and not recurrent and all(group.latent for group in groups):
        tier_copies = math.ceil(tp / NODE_GPUS)

    by_reach: dict[int, float] = {0: 0.0}
    for group, size in zip(groups, sizes, strict=True):
        reach = group.span_tokens if group.kind == "window" else 0
        by_reach[reach] = by_reach.get(reach, 0.0) + size
    share = tier_copies / hbm_copies
    lanes = [
        LayerGroup("window" if reach else "full", reach, size, size * share)
        for reach, size in by_reach.items()
    ]
    window_bytes = sum(lane.hbm_bytes for lane in lanes[1:])
    if state_bytes:
        lanes.append(LayerGroup("state", 0, state_bytes, state_bytes * share))
    spare = 0.0
    if engine == "sglang" and not recurrent:
        usual = SGLANG_COMPRESSED_WINDOW_SHARE if compressed else SGLANG_WINDOW_SHARE
        spare = window_bytes * (usual if by_reach[0] else 1)
    elif engine == "vllm" and any(group.chunked for group in groups):
        spare = window_bytes
    return Storage(
        tp=tp,
        lanes=tuple(lanes),
        block_tokens=block_tokens,
        hit_tokens=hit_tokens,
        hbm_copies=hbm_copies,
        tier_copies=tier_copies,
        checkpoints=engine != "ideal" and bool(recurrent or windowed) and not (spare or rebuilt),
        spare_bytes_per_token=spare,
        split_pool=engine == "sglang" and bool(spare and by_reach[0]),
        running_snapshots=2 if recurrent and engine != "ideal" else 1,
    )
