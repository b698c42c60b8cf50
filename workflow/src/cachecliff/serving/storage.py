"""What an engine keeps of a model's KV, in HBM and in a tier below it."""

import math
from dataclasses import dataclass

import numpy as np

from cachecliff.errors import unknown_name
from cachecliff.models.architecture import Architecture, Attention, Numbers

ENGINES = ("vllm", "sglang", "ideal")
VLLM_BLOCK_TOKENS = 64


def engine_named(name: object) -> str:
    if (engine := str(name).strip().lower()) not in ENGINES:
        raise unknown_name("engine", str(name), ENGINES)
    return engine


def copies_of(group: Attention, tp: int) -> int:
    """The GPUs of a rank that hold each of this group's heads."""
    return max(1, tp // group.kv_heads)


@dataclass(frozen=True)
class Storage:
    """Bytes are summed over the GPUs of one rank."""

    model: Architecture
    kv_dtype: str
    tp: int
    block_tokens: int
    hit_tokens: int
    """A hit is a multiple of this."""
    hbm_copies: float
    tier_copies: float
    hbm_bytes_per_token: float
    tier_bytes_per_token: float

    def running_bytes(self, tokens: Numbers) -> Numbers:
        """The HBM that a running sequence pins."""
        return self.model.kv_bytes(tokens, self.kv_dtype) * self.hbm_copies

    def load_bytes(self, tokens: Numbers) -> Numbers:
        """Read from a tier to resume a prefix."""
        return self.model.kv_bytes(tokens, self.kv_dtype) * self.tier_copies

    def link_bytes(self, tokens: Numbers) -> Numbers:
        """What such a load sends over one GPU's host link."""
        return np.divide(self.running_bytes(tokens), self.tp)


def storage_of(model: Architecture, engine: str, tp: int, kv_dtype: str) -> Storage:
    copies = max(1, tp // model.kv_heads)
    latent = all(group.latent for group in model.attention if group.kind != "indexer")
    tier_copies = 1 if engine == "ideal" or (engine == "vllm" and latent) else copies
    token_bytes = sum(group.bytes_per_token(kv_dtype) for group in model.attention)
    block_tokens, hit_tokens = VLLM_BLOCK_TOKENS if engine == "vllm" else 1, 1
    if model.state_bytes and engine == "vllm":
        hit_tokens = block_tokens = 64 * math.ceil(model.state_bytes / 3 / token_bytes / copies / 64)
    shape = (block_tokens, hit_tokens, copies, tier_copies, token_bytes * copies, token_bytes * tier_copies)
    return Storage(model, kv_dtype, tp, *shape)
