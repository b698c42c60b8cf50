"""What the sums need to know of a model: its weights, its attention and its KV cache."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Numbers = float | NDArray[np.float64]
"""One value or an array of them. Every sum in this package broadcasts."""


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    """Latent attention has one, which every GPU holds whole."""
    full_layers: int
    window_layers: int
    window_tokens: int
    kv_elements: int
    """Cached by one attention layer for one token."""
    flop_per_pair: int
    """Spent by one attention layer on one query and one key, over all heads."""
    state_bytes: int
    """Recurrent state of one sequence, whatever its length."""
    dense_params: int
    """In the layers, and used by every token."""
    expert_params: int
    active_expert_share: float
    head_params: int
    embedding_params: int
    """Zero when the output head shares the embedding."""
    mlp_activations: int
    """Elements that one token's activation functions read and write, over all layers."""
    quantization: str
    """The checkpoint's `quant_method`, or empty."""
    assumptions: tuple[str, ...] = ()
    context_tokens: int = 0
    """Zero if the config does not say."""

    @property
    def params(self) -> int:
        return self.dense_params + self.expert_params + self.head_params + self.embedding_params

    @property
    def active_params(self) -> float:
        return self.dense_params + self.expert_params * self.active_expert_share

    def context_caveats(self, longest_tokens: float) -> tuple[str, ...]:
        """A caveat and no refusal, because an engine can stretch the context by scaling the positions."""
        if not 0 < self.context_tokens < longest_tokens:
            return ()
        return (
            f"A prompt of {longest_tokens:,.0f} tokens is past {self.name}'s context of {self.context_tokens:,}. "
            "An engine refuses it unless the context is extended, and the figures assume that it is.",
        )

    def kv_bytes(self, tokens: Numbers, element_bytes: int = 2) -> Numbers:
        """One copy of the cache of a sequence of this length."""
        held: Numbers = self.full_layers * tokens + self.window_layers * np.minimum(
            tokens, self.window_tokens
        )
        return held * float(self.kv_elements * element_bytes) + self.state_bytes * (tokens > 0)

    def attention_flop(self, tokens: Numbers) -> Numbers:
        """Causal attention over the first `tokens` positions."""
        inside: Numbers = np.minimum(tokens, self.window_tokens)
        full = tokens * (tokens + 1) / 2
        windowed = inside * (inside + 1) / 2 + (tokens - inside) * self.window_tokens
        return (self.full_layers * full + self.window_layers * windowed) * float(self.flop_per_pair)
