"""The lines that start one replica of vLLM."""

import math

from cachecliff.planning.deploy.shell import (
    FP8_BLOCK,
    Checkpoint,
    Tiers,
    command,
    expert_shard,
    flags,
    nodes_of,
    tiers_of,
    under_dynamo,
    variable,
)
from cachecliff.serving.engines import GIB, VERSIONS
from cachecliff.serving.storage import VLLM_BLOCK_TOKENS
from cachecliff.simulator.layout import layouts_of
from cachecliff.simulator.spec import Deployment, Pool

LMCACHE_VERSIONS = {"vllm": "0.34.0", "lmcache": "0.5.7.post1"}
"""vLLM's own file tier never evicts, so LMCache holds files. Its connector crashes under vLLM 0.35.0."""
STAGING_GIB = 32
LEAST_REFINED_BLOCK = 32
"""vLLM can cut an FP8 expert's blocks of scales down to this."""
_METHODS = {"mtp": "mtp", "eagle": "eagle3", "dflash": "dflash", "ngram": "ngram"}


def versions(deployment: Deployment) -> str:
    if deployment.uses_lmcache:
        return (
            "vLLM {vllm} and LMCache {lmcache}".format(**LMCACHE_VERSIONS)
            + f", which crashes under vLLM {VERSIONS['vllm']}"
        )
    return f"vLLM {VERSIONS['vllm']}"


def _tier_lines(deployment: Deployment, pool: Pool, tiers: Tiers, nodes: int) -> list[str]:
    lines = list(tiers.notes)
    if deployment.placement == "add" and (tiers.files or tiers.memory_bytes):
        lines.append(
            "# vLLM has no setting for --placement add. Its tiers hold copies, and so hit less than simulated."
        )
    memory_gib = tiers.memory_bytes / nodes / GIB or STAGING_GIB * bool(tiers.files)
    if tiers.files and not tiers.memory_bytes:
        lines.append(
            f"# LMCache stages each transfer in host memory. These {STAGING_GIB} GiB a node are not priced."
        )
    if memory_gib:
        size = math.ceil(memory_gib) + 1
        lines.append(f"# Each node's /dev/shm must hold {size} GiB: with Docker, give --shm-size {size}g.")
    if tiers.files:
        words = ["lmcache", "server", *flags(l1_size_gb=f"{memory_gib:.6g}", eviction_policy="LRU")]
        if pool.ranks % nodes:
            words += flags(host=variable("HOST"))
            lines.append(
                "# HOST is the node's own address. SERVERS is tcp://HOST:5555 of each node in order, with commas."
            )
            lines += ["# LMCache refuses data-parallel ranks that each span nodes."] * (pool.ranks > 1)
        for folder, size_bytes in tiers.files.items():
            limit = {
                "max_capacity_gb": math.floor(1000 * size_bytes / nodes / GIB) / 1000,
                "eviction": {"eviction_policy": "LRU"},
            }
            words += flags(l2_adapter={"type": "fs_native", "base_path": folder, **limit})
        lines.append(f"{command(words)} &{'  # On each node.' * (nodes > 1)}")
    return lines


def _connector_flags(pool: Pool, tiers: Tiers, nodes: int) -> list[str]:
    """vLLM gives its own CPU tier to each data-parallel rank. Its flag would replace any other connector."""
    rank_bytes, connectors = int(tiers.memory_bytes / pool.ranks), list[dict[str, object]]()
    if pool.role == "both" and not tiers.files:
        return flags(kv_offloading_size=rank_bytes and f"{rank_bytes / GIB:.6g}")
    if pool.role != "both":
        connectors.append(
            {
                "kv_connector": "NixlConnector",
                "kv_role": "kv_producer" if pool.role == "prefill" else "kv_consumer",
            }
        )
    if tiers.files:
        connectors.append({"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"})
        if pool.ranks % nodes:  # One scheduler then asks the LMCache server of every node.
            connectors[-1]["kv_connector_extra_config"] = {"lmcache.mp.server_urls": variable("SERVERS")}
    elif rank_bytes:
        size = {"kv_connector_extra_config": {"cpu_bytes_to_use": rank_bytes}}
        connectors.append({"kv_connector": "OffloadingConnector", "kv_role": "kv_both", **size})
    both = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": connectors},
    }
    return flags(kv_transfer_config=both if connectors[1:] else connectors[0])


def _speculation(pool: Pool) -> dict[str, object] | None:
    if not (speculation := pool.speculation):
        return None
    method = _METHODS.get(speculation.drafter, "draft_model")
    config: dict[str, object] = {"method": method, "num_speculative_tokens": speculation.drafts}
    return config | ({} if method in ("mtp", "ngram") else {"model": variable("DRAFTER")})


def _node_flags(deployment: Deployment, pool: Pool, node: int) -> list[str]:
    """llm-d names a rank by its port, so there every node serves its own ranks. Otherwise the first serves all."""
    assert pool.server
    nodes, ranks, head = nodes_of(pool.server), pool.ranks, variable("HEAD")
    by_port = ranks > 1 and deployment.routing.startswith("llm-d") and not ranks % nodes
    if ranks % nodes:
        return flags(nnodes=nodes, node_rank=str(node), master_addr=head, headless=node > 0)
    return flags(
        data_parallel_size_local=(nodes > 1 or by_port) and ranks // nodes,
        data_parallel_start_rank=node * ranks // nodes,
        data_parallel_address=nodes > 1 and head,
        data_parallel_rpc_port=nodes > 1 and 13345,
        data_parallel_multi_port_external_lb=by_port and ranks > nodes,
        data_parallel_hybrid_lb=nodes > 1 and (under_dynamo(deployment) or (by_port and ranks == nodes)),
        headless=node > 0 and not (by_port or under_dynamo(deployment)),
    )


def lines(
    deployment: Deployment, pool: Pool, checkpoint: Checkpoint, log_block_tokens: int | None
) -> list[str]:
    server, limits, tiers = pool.server, pool.limits, tiers_of(deployment, pool)
    assert server
    words = ["vllm", "serve", checkpoint.word]
    if under_dynamo(deployment):
        words = ["python", "-m", "dynamo.vllm", "--model", checkpoint.word]
        events = {"enable_kv_cache_events": True, "publisher": "zmq"} if pool.role != "decode" else None
        words += flags(disaggregation_mode=pool.role != "both" and pool.role, kv_events_config=events)
    block = deployment.block_tokens or VLLM_BLOCK_TOKENS
    given_tokens = (
        deployment.gpu_blocks
        and layouts_of(deployment, log_block_tokens)[pool.role == "decode"].gpu_cache_tokens
    )
    words += flags(
        tensor_parallel_size=server.tp,
        data_parallel_size=server.dp > 1 and server.dp,
        enable_expert_parallel=server.dp > 1
        or math.gcd(FP8_BLOCK, expert_shard(server)) < LEAST_REFINED_BLOCK,
        quantization=checkpoint.quantised and "fp8",
        dtype=server.dtype == "fp16" and "float16",
        kv_cache_dtype="fp8"
        if server.kv_dtype == "fp8"
        else server.model.precision.kv_dtype != "bf16" and "bfloat16",
        # -1 is the model's context, or the longest request that the cache turns out to hold.
        max_model_len=deployment.max_model_len or -1,
        gpu_memory_utilization=limits.memory_share < 1 and limits.memory_share,
        block_size=deployment.block_tokens,
        num_gpu_blocks_override=given_tokens and given_tokens // block + 1,
        max_num_batched_tokens=limits.step_tokens,
        max_num_seqs=limits.sequences,
        enable_prefix_caching=deployment.prefix_caching,
        no_enable_prefix_caching=not deployment.prefix_caching,
        no_async_scheduling=deployment.scheduling == "sync",
        moe_backend=server.moe_backend != "auto" and server.moe_backend,
        max_cudagraph_capture_size=server.max_cudagraph_capture_size,
        speculative_config=(speculation := _speculation(pool)),
    )
    words += _connector_flags(pool, tiers, nodes_of(server))
    environment = {
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": int(0 < server.model.context_tokens < deployment.context_tokens),
        "VLLM_NIXL_SIDE_CHANNEL_HOST": pool.role != "both" and variable("HOST"),
    }
    notes = ["# Set DRAFTER to the drafter's checkpoint."] * bool(speculation and "model" in speculation)
    notes += ["# HOST is the node's own address."] * (pool.role == "prefill")
    nodes = range(nodes_of(server))
    commands = (command([*words, *_node_flags(deployment, pool, node)], **environment) for node in nodes)
    return [*notes, *_tier_lines(deployment, pool, tiers, len(nodes)), *commands]
