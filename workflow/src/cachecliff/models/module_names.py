"""Match the lists of modules in a quantisation config against our own names for a layer's matrices."""

import fnmatch
import re
from collections.abc import Iterable

# What a family's checkpoints call our blocks. `latent` is the projections around latent experts.
_USUAL = {"experts": "mlp.experts", "shared_experts": "mlp.shared_experts", "latent": "mlp"}
_BLOCKS = {
    "qwen.*": {"shared_experts": "mlp.shared_expert"},
    "mixtral|minimax.*|kimi_linear|phimoe": {
        "experts": "block_sparse_moe.experts",
        "shared_experts": "block_sparse_moe.shared_experts",
        "latent": "block_sparse_moe",
    },
    "llama4.*": {
        "mlp": "feed_forward",
        "experts": "feed_forward.experts",
        "shared_experts": "feed_forward.shared_expert",
    },
    "nemotron_h.*": {
        **dict.fromkeys(("self_attn", "mamba", "mlp", "latent"), "mixer"),
        "experts": "mixer.experts",
        "shared_experts": "mixer.shared_experts",
    },
    "gemma4.*": {"experts": "experts moe.experts"},
    "step3.*": {"experts": "moe moe.experts", "shared_experts": "share_expert moe.share_expert"},
    "deepseek_v4.*": {
        "self_attn": "attn self_attn",
        "experts": "ffn.experts",
        "shared_experts": "ffn.shared_experts",
    },
}
_LEAVES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    "gate_proj": "gate_up_proj w1",
    "up_proj": "gate_up_proj w3",
    "down_proj": "w2",
    "fc1_latent_proj": "routed_expert_down_proj",
    "fc2_latent_proj": "routed_expert_up_proj",
}
_ROOT = re.compile(r"^(?:(?:model|language_model|backbone|transformer|thinker)\.)+|^(?=layers\.)")
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.", "")


def blocks_of(family: str, patterns: Iterable[str]) -> dict[str, str]:
    """Transformers 5 saves every family's experts under `mlp`, so the lists themselves settle it."""
    own = next((blocks for names, blocks in _BLOCKS.items() if re.fullmatch(names, family)), {})
    renamed = not family.startswith("qwen") and re.search(r"mlp\\?\.(shared_)?experts", " ".join(patterns))
    return _USUAL | {block: name for block, name in own.items() if not (renamed and block in _USUAL)}


def spellings(blocks: dict[str, str], layer: int, matrix: str) -> list[str]:
    """The names that a checkpoint may have for a matrix. The first expert stands for all of them."""
    block, _, leaf = matrix.partition(".")
    parents = blocks.get(block, block).split()
    parents += [f"{parent}.0" for parent in parents if block == "experts"]
    leaves = (leaf, *_LEAVES.get(leaf, "").split())
    return [f"model.layers.{layer}.{parent}.{name}" for parent in parents for name in leaves]


class Modules:
    """A list of names, globs and `re:` patterns. A name or a glob also covers the modules inside it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        """Raises re.error for a bad pattern."""
        self._names: set[str] = set()
        self._regexes: list[re.Pattern[str]] = []
        globs = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._regexes.append(re.compile(pattern[3:]))
                continue
            name = _ROOT.sub("model.", pattern).removesuffix(".weight")
            if "*" in name or "?" in name:
                globs += [name] if name.endswith("*") else [name, f"{name}.*"]
            else:
                self._names.add(name)
        self._globs = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None

    def _covers(self, name: str) -> bool:
        parts = name.split(".")
        # Whole segments only, so that the router `mlp.gate` does not cover `mlp.gate_proj`.
        runs = (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        rooted = (root + name.removeprefix("model.") for root in _ROOTS)
        return bool(
            (self._names and not self._names.isdisjoint(runs))
            or (self._globs and self._globs.match(name))
            or (self._regexes and any(regex.match(full) for full in rooted for regex in self._regexes))
        )

    def covers(self, names: list[str]) -> bool:
        return bool(self._names or self._globs or self._regexes) and any(map(self._covers, names))
