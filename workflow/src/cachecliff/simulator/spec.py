"""What serves the traffic: replicas of a server, their router, their tiers and their scheduler's limits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachecliff.errors import InputError, unknown_name
from cachecliff.serving.step_time import StepTime

if TYPE_CHECKING:
    from cachecliff.hardware.specs import Tier
    from cachecliff.serving.server import Server

ROUTINGS = ("round-robin", "least-load", "prefix-affinity", "kv-aware", "random")
MAX_TIERS = 8
_CHOICES = {"routing": ROUTINGS, "placement": ("copy", "add"), "scheduling": ("async", "sync")}
_RANGES = {
    "replicas": (1, 1024),
    "gpu_blocks": (2, 10**9),
    "block_tokens": (1, 10**6),
    "max_num_batched_tokens": (1, 10**7),
    "max_num_seqs": (1, 10**6),
    "max_model_len": (2, 10**9),
}


@dataclass(frozen=True)
class Deployment:
    """Needs a `server`, a `step_time`, or both. The limits are each scheduler's, under vLLM's names."""

    server: "Server | None" = None
    step_time: StepTime | None = None
    """Replaces the server's own."""
    replicas: int = 1
    routing: str = "kv-aware"
    tiers: "tuple[Tier, ...]" = ()
    placement: str = "copy"
    ttl_s: float | None = None
    gpu_blocks: int | None = None
    """With the null block. Left out, it is what the weights leave, and without a server there is no limit."""
    block_tokens: int | None = None
    gpu_memory_share: float = 0.9
    max_num_batched_tokens: int = 8192
    max_num_seqs: int = 1024
    max_model_len: int | None = None
    """Left out, it is the model's context."""
    scheduling: str = "async"
    prefix_caching: bool = True

    def __post_init__(self) -> None:
        if not (self.server or self.step_time):
            raise InputError("give --model and --gpu, or the step's times with --step-time FILE.")
        for name, known in _CHOICES.items():
            typed = str(getattr(self, name))
            if (choice := typed.strip().lower().replace("_", "-")) not in known:
                raise unknown_name(name, typed, known)
            object.__setattr__(self, name, choice)
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                flag = "block-size" if name == "block_tokens" else name.replace("_", "-")
                raise InputError(f"--{flag} must be from {least} to {most:,}, not {value:,}.")
        if self.ttl_s is not None and not self.ttl_s > 0:
            raise InputError("--ttl must be above 0. Leave it out to keep blocks until they are evicted.")
        if not 0 < self.gpu_memory_share <= 1:
            raise InputError(
                f"--gpu-memory-share must be above 0 and at most 1, not {self.gpu_memory_share}."
            )
        if len(self.tiers) > MAX_TIERS:
            raise InputError(f"{len(self.tiers)} tiers are too many. Give at most {MAX_TIERS}.")
        if self.tiers and not self.server:
            raise InputError(
                "a tier needs the bytes of a token and the GPU's host link. Give --model and --gpu as well: "
                "--step-time still sets the times."
            )
        if self.tiers and not self.prefix_caching:
            raise InputError("without prefix caching a tier would hold nothing. Leave out one of the two.")

    @property
    def ranks(self) -> int:
        """The schedulers of one replica."""
        return self.server.dp if self.server else 1

    @property
    def context_tokens(self) -> int:
        """The most that a prompt and its reply may come to, or 0 for no limit."""
        return self.max_model_len or (self.server.model.context_tokens if self.server else 0)
