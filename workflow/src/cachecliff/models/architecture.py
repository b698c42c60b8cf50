"""What the sums need to know of a model: its groups of layers, what each caches, and its weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Numbers = float | NDArray[np.float64]
"""One value or an array of them. Every sum in this package broadcasts."""

Kind = Literal["full", "window", "sparse", "compressed", "indexer"]
Part = Literal["attention", "mlp", "experts", "head", "embedding", "vision"]


@dataclass(frozen=True)
class Attention:
    """Layers that cache and attend alike. A layer with several caches belongs to several groups.

    An entry is what one layer caches for one position, over all its key-value heads.
    """

    kind: Kind
    layers: int
    heads: int
    kv_heads: int
    entry_bytes_16bit: int
    entry_bytes_fp8: int
    prefill_flop_per_pair: int
    """Spent by one layer on one query and one entry, over all heads."""
    decode_flop_per_pair: int
    span_tokens: int = 0
    """The most of its context that a query attends: a window or a top-k. Zero is all of it."""
    tokens_per_entry: int = 1
    latent: bool = False
    """One cache serves all the heads, so every GPU holds it whole."""
    chunked: bool = False
    """The window restarts at each multiple of its length, as in Llama 4."""
    rebuilt: bool = False
    """vLLM does not cache this window, but computes it again after a hit."""
    borrows: bool = False
    """These layers read an earlier layer's cache, and have none of their own."""

    def read_bytes_per_token(self, kv_dtype: str) -> float:
        """Over all the layers, for each token attended."""
        entry_bytes = self.entry_bytes_fp8 if kv_dtype == "fp8" else self.entry_bytes_16bit
        return self.layers * entry_bytes / self.tokens_per_entry

    def bytes_per_token(self, kv_dtype: str) -> float:
        """Over all the layers, for each token kept."""
        return 0.0 if self.borrows else self.read_bytes_per_token(kv_dtype)

    def kept_tokens(self, tokens: Numbers) -> Numbers:
        return np.minimum(tokens, self.span_tokens) if self.kind == "window" else tokens


@dataclass(frozen=True)
class Recurrent:
    """Mamba or linear-attention layers. The figures are those of one layer."""

    layers: int
    state_bytes: int
    """Of one sequence, whatever its length."""
    flop_per_token: int
    sglang_state_bytes: int
    """SGLang keeps the state in float32 unless the config names a type."""


@dataclass(frozen=True)
class Experts:
    """Routed experts. A token uses `active` of `count` in each layer."""

    layers: int
    count: int
    active: int
    input_size: int
    """The elements that a token sends to an expert: the hidden size, or a latent one."""


@dataclass(frozen=True)
class Weights:
    """`mlp` is the dense feed-forward and the shared experts. `attention` includes recurrent layers."""

    part: Part
    params: int
    dtype: str
    bits: float
    """For each weight, with its share of the scales."""
    activation_bits: int = 16

    @property
    def total_bytes(self) -> float:
        return self.params * self.bits / 8


@dataclass(frozen=True)
class Precision:
    """What a checkpoint says of its own types, and where it says so."""

    dtype: str = "bf16"
    """The type of most of the quantised weights. It is empty if the method is one that we cannot size."""
    method: str = ""
    source: str = ""
    kv_dtype: str = "bf16"
    """Empty if it is one that we cannot size."""
    kv_source: str = ""
    block: int = 0
    """How many weights of a row share a scale. Zero if a GPU may take any part of a row."""
    dense_blocks: int = 0
    """The most GPUs over which the quantised dense and shared feed-forwards divide in whole blocks. Zero is any."""


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: int
    hidden_size: int
    attention: tuple[Attention, ...]
    recurrent: Recurrent | None
    experts: Experts | None
    weights: tuple[Weights, ...]
    """As the checkpoint stores them. A tied embedding is counted once, as the head."""
    precision: Precision
    mlp_activations: int
    """Elements that one token's activation functions read and write, over all layers."""
    assumptions: tuple[str, ...] = ()
    context_tokens: int = 0
    """Zero if the config does not say."""
    compressor_bytes: int = 0
    """What compressed layers hold of a sequence's tokens that they have yet to pool."""
    repository: str = ""
    """The model's name on the Hugging Face hub, where we know it."""
    wide_norms: bool = False
    """Queries and keys are normed over all heads at once, which takes kernels and an all-reduce of its own."""
    is_gpt_oss: bool = False
    """Engines give it a kernel of its own for MXFP4 experts, and vLLM larger CUDA graphs."""

    @property
    def heads(self) -> int:
        """The most GPUs over which every layer's query heads divide."""
        return math.gcd(*(group.heads for group in self.attention if group.kind != "indexer"))

    @property
    def kv_heads(self) -> int:
        return min(group.kv_heads for group in self.attention if group.kind != "indexer")

    @property
    def window_layers(self) -> int:
        return sum(group.layers for group in self.attention if group.kind == "window")

    @property
    def state_bytes(self) -> int:
        return self.recurrent.layers * self.recurrent.state_bytes if self.recurrent else 0

    def _params(self, *parts: Part) -> int:
        return sum(weights.params for weights in self.weights if weights.part in parts)

    @property
    def params(self) -> int:
        return sum(weights.params for weights in self.weights)

    @cached_property
    def dense_params(self) -> int:
        """In the layers, and used by every token."""
        return self._params("attention", "mlp")

    @cached_property
    def expert_params(self) -> int:
        return self._params("experts")

    @property
    def head_params(self) -> int:
        return self._params("head")

    @property
    def active_expert_share(self) -> float:
        return self.experts.active / self.experts.count if self.experts else 0.0

    @property
    def active_params(self) -> float:
        return self.dense_params + self.expert_params * self.active_expert_share

    def kv_bytes(self, tokens: Numbers, kv_dtype: str = "bf16") -> Numbers:
        """One copy of the cache of a sequence of this length, with no padding."""
        held = (group.kept_tokens(tokens) * group.bytes_per_token(kv_dtype) for group in self.attention)
        return sum(held, np.multiply(tokens > 0, float(self.state_bytes)))
