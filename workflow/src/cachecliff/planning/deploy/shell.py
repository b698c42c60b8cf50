"""What the engines' lines share: quoting, the checkpoint, the nodes of a replica, and where each tier lives."""

import json
import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cachecliff.hardware.specs import Tier
from cachecliff.serving.server import Server
from cachecliff.serving.storage import NODE_GPUS
from cachecliff.simulator.spec import Deployment, Pool

TRAY_GPUS = 4
"""In a node of a rack whose GPUs are all linked."""
FP8_BLOCK = 128
_VARIABLE = re.compile(r"(?:\0|\\u0000)(\w+)(?:\0|\\u0000)")


def variable(name: str) -> str:
    """Stands, in a word or in its JSON, for a shell variable. The shell stops if it is not set."""
    return f"\0{name}\0"


def flags(**values: object) -> list[str]:
    """A value of True gives the bare flag, a false one nothing, and a dict its JSON."""
    words = []
    for key, value in values.items():
        text = json.dumps(value, separators=(",", ":")) if isinstance(value, dict) else str(value)
        words += [f"--{key.replace('_', '-')}", text][: 1 if value is True else 2 if value else 0]
    return words


def command(words: Iterable[str], **environment: object) -> str:
    def quoted(word: str) -> str:
        parts = enumerate(_VARIABLE.split(word) if "\0" in word or word.startswith('{"') else [word])
        return "".join(f'"${{{part}:?}}"' if odd % 2 else shlex.quote(part) for odd, part in parts if part)

    settings = (f"{name}={quoted(str(value))}" for name, value in environment.items() if value)
    return " ".join([*settings, *map(quoted, words)])


def named(repository: str, typed: str, fallback: str) -> str:
    """A checkpoint by its folder or its name on the hub. Without either, the variable `fallback`."""
    path = Path(typed)
    folder = path.parent if path.name == "config.json" else path
    if (folder / "config.json").is_file():
        return f"./{folder}" if str(folder).startswith("-") else str(folder)
    return repository or variable(fallback)


@dataclass(frozen=True)
class Checkpoint:
    word: str
    quantised: bool
    """The engine is to make FP8 of 16-bit weights as it loads them."""
    note: str


def checkpoint_of(server: Server, typed: str) -> Checkpoint:
    stored, wanted = server.model.precision.dtype, server.dtype
    quantised = wanted == "fp8" and stored == "bf16"
    is_usable = quantised or stored == wanted or (stored, wanted) == ("bf16", "fp16")
    word = named(server.model.repository, typed, "MODEL") if is_usable else variable("MODEL")
    if word == variable("MODEL"):
        return Checkpoint(word, False, f" Set MODEL to the model's {wanted} checkpoint.")
    return Checkpoint(word, quantised, "")


def expert_shard(server: Server) -> int:
    """The width of each GPU's part of a routed FP8 expert, if it may be scaled in blocks. Otherwise 0."""
    model, experts = server.model, server.model.experts
    if not experts or not any(one.part == "experts" and one.dtype == "fp8" for one in server.weights):
        return 0
    return model.expert_params // (3 * experts.layers * experts.count * experts.input_size * server.tp)


def nodes_of(server: Server) -> int:
    """Every node of a replica has as many of its GPUs."""
    least = math.ceil(server.gpus / (TRAY_GPUS if server.gpu.domain_gpus > NODE_GPUS else NODE_GPUS))
    return next(nodes for nodes in range(least, server.gpus + 1) if not server.gpus % nodes)


@dataclass(frozen=True)
class Tiers:
    """A replica's tiers, as an engine is told of them."""

    memory_bytes: float
    files: dict[str, float]
    """Each folder, with what one replica may write there."""
    notes: list[str]


def tiers_of(deployment: Deployment, pool: Pool) -> Tiers:
    """Only the first pool has tiers. Every writer counts its own files alone, so they divide a shared tier."""
    tiers: tuple[Tier, ...] = deployment.tiers if pool.role != "decode" else ()
    host = tiers[0] if tiers and tiers[0].kind != "storage" and not tiers[0].shared else None
    notes = (
        [f"# Expose the {host.kind} tier to each host as memory."] if host and "ddr" not in host.kind else []
    )
    files = {}
    for place, tier in enumerate(tiers[bool(host) :]):
        folder = f"/mnt/kv{place or ''}"
        files[folder] = tier.capacity_bytes / (pool.replicas if tier.shared else 1)
        whose = "that every replica shares" if tier.shared else "of each replica's own"
        notes.append(f"# Mount the {tier.kind} tier at {folder}, as a file system {whose}.")
    return Tiers(host.capacity_bytes if host else 0, files, notes)


def needs_router(deployment: Deployment) -> bool:
    return sum(pool.replicas * pool.ranks for pool in deployment.pools) > 1


def under_dynamo(deployment: Deployment) -> bool:
    return deployment.routing in ("kv-aware", "dynamo") and needs_router(deployment)
