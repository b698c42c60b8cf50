"""The commands that deploy a fleet.

The settings were checked against vLLM's source and offloading guide, and LMCache's source, at the versions below.
"""

import json
import shlex
from pathlib import PurePath

from cachecliff.planning.fleet.question import HOST_MEMORY
from cachecliff.simulator import Deployment, Workload

VLLM_VERSION, LMCACHE_VERSION = "0.35.0", "0.5.7"
STAGING_GIB = 32
GIB = 2**30
_ROUTERS = {
    "kv-aware": "a router that weighs each replica's cached prefix against its queue, as llm-d and Dynamo do",
    "prefix-affinity": "a router that sends a prefix to the replica that last served it",
    "least-load": "a load balancer that picks the least loaded",
    "round-robin": "a round-robin load balancer",
}


def _flags(**values: object) -> list[str]:
    return [
        word for key, value in values.items() if value for word in (f"--{key.replace('_', '-')}", str(value))
    ]


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _offloading(fleet: Deployment) -> tuple[list[str], list[str]]:
    """The lines that come before `vllm serve`, and its flags. vLLM's own file tier never evicts, so LMCache has it."""
    in_memory = [tier for tier in fleet.tiers if tier.kind != "storage"]
    memory_bytes = max((tier.capacity_bytes for tier in in_memory), default=0)
    lines = [
        f"# Expose the {tier.kind} tier to each host as memory."
        for tier in in_memory
        if tier.kind not in HOST_MEMORY
    ]
    if any(tier.shared for tier in in_memory):
        return [
            "# A memory tier that all replicas share needs a remote store, whose settings are not given here."
        ], []
    if not (disk := next((tier for tier in fleet.tiers if tier.kind == "storage"), None)):
        # vLLM gives this many GiB to each data-parallel rank.
        return lines, _flags(kv_offloading_size=memory_bytes and f"{memory_bytes / fleet.ranks / GIB:.4g}")
    adapter = {
        "type": "fs_native",
        "base_path": "/mnt/kv",
        "max_capacity_gb": round(disk.capacity_bytes / GIB, 1),
        "eviction": {"eviction_policy": "LRU"},
    }
    if disk.shared:
        lines.append("# Every replica mounts the same file system at /mnt/kv.")
    if not memory_bytes:
        lines.append(
            f"# LMCache stages each transfer in host memory. These {STAGING_GIB} GiB are not priced."
        )
    server = ["--l1-size-gb", f"{memory_bytes / GIB or STAGING_GIB:.4g}", "--eviction-policy", "LRU"]
    lines.append(shlex.join(["lmcache", "server", *server, "--l2-adapter", _compact(adapter)]) + " &")
    return lines, [
        "--kv-transfer-config",
        _compact({"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}),
    ]


def routers_for(deployment: Deployment) -> tuple[str, ...]:
    return tuple(_ROUTERS)


def settings(fleet: Deployment, workload: Workload, model: str) -> list[str]:
    """Shell lines for one replica. Only the commands hold text that a user typed, and there it is quoted."""
    deployment, server = fleet, fleet.server
    assert server
    if server.engine != "vllm":
        return [f"# Settings are given for vLLM only, and this plan is for --engine {server.engine}."]
    before, offloading = _offloading(fleet)
    model = server.model.repository or model
    checkpoint = str(PurePath(model).parent) if PurePath(model).name == "config.json" else model
    words = ["vllm", "serve", f"./{checkpoint}" if checkpoint.startswith("-") else checkpoint]
    words += _flags(tensor_parallel_size=server.tp, data_parallel_size=server.dp > 1 and server.dp)
    words += ["--enable-expert-parallel"] * (server.dp > 1) + ["--enable-prefix-caching"]
    words += _flags(
        kv_cache_dtype=server.kv_dtype == "fp8" and "fp8",
        gpu_memory_utilization=deployment.pools[-1].gpu_memory_share,
        max_num_batched_tokens=deployment.pools[-1].max_num_batched_tokens,
        max_num_seqs=deployment.pools[-1].max_num_seqs,
    )
    versions = f"vLLM {VLLM_VERSION}" + f" and LMCache {LMCACHE_VERSION}" * any(
        "lmcache" in line for line in before
    )
    router = f", behind {_ROUTERS.get(fleet.routing, 'a router')}" if fleet.replicas > 1 else ""
    return [
        f"# For {versions}. Name the model's {server.dtype} checkpoint after `vllm serve`.",
        f"# Run {fleet.replicas} of these{router}.",
        *before,
        shlex.join([*words, *offloading]),
    ]
