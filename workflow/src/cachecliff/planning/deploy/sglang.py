"""The lines that start one replica of SGLang. Its limits are for all of a replica's ranks together."""

from cachecliff.planning.deploy.shell import (
    FP8_BLOCK,
    Checkpoint,
    Tiers,
    command,
    expert_shard,
    flags,
    needs_router,
    nodes_of,
    tiers_of,
    under_dynamo,
    variable,
)
from cachecliff.serving.engines import SGLANG_STORAGE_PAGE_TOKENS, VERSIONS
from cachecliff.simulator.layout import layouts_of
from cachecliff.simulator.spec import Deployment, Pool

_ALGORITHMS = {"mtp": "EAGLE", "eagle": "EAGLE3", "dflash": "DFLASH", "ngram": "NGRAM"}


def versions(deployment: Deployment) -> str:
    return f"SGLang {VERSIONS['sglang']}"


def _hicache_flags(deployment: Deployment, tiers: Tiers, gpus: int) -> list[str]:
    """Its host pool is in whole GB for each GPU."""
    return flags(
        enable_hierarchical_cache=bool(tiers.memory_bytes or tiers.files),
        hicache_size=tiers.memory_bytes and max(1, int(tiers.memory_bytes / gpus / 1e9)),
        hicache_host_memory_mode=tiers.files and not tiers.memory_bytes and "buffer_only",
        hicache_write_policy=tiers.memory_bytes and deployment.placement == "add" and "write_back",
        hicache_storage_backend=bool(tiers.files) and "file",
    )


def _speculation_flags(pool: Pool) -> list[str]:
    if not (speculation := pool.speculation):
        return []
    kind = speculation.drafter
    in_steps = kind not in ("dflash", "ngram")
    return flags(
        speculative_algorithm=_ALGORITHMS.get(kind, "STANDALONE"),
        speculative_draft_model_path=kind not in ("mtp", "ngram") and variable("DRAFTER"),
        speculative_num_steps=in_steps and speculation.drafts,
        speculative_eagle_topk=int(in_steps),
        speculative_num_draft_tokens=speculation.drafts + 1,
    )


def lines(
    deployment: Deployment, pool: Pool, checkpoint: Checkpoint, log_block_tokens: int | None
) -> list[str]:
    server, limits, tiers = pool.server, pool.limits, tiers_of(deployment, pool)
    assert server
    dynamo, ranks, nodes = under_dynamo(deployment), server.dp, nodes_of(server)
    page = deployment.block_tokens or (
        tiers.files and max(SGLANG_STORAGE_PAGE_TOKENS, server.storage.block_tokens)
    )
    words = [
        "python",
        "-m",
        "dynamo.sglang" if dynamo else "sglang.launch_server",
        "--model-path",
        checkpoint.word,
    ]
    words += flags(
        host=needs_router(deployment) and "0.0.0.0",
        kv_events_config={"publisher": "zmq"} if dynamo and pool.role != "decode" else None,
        tp_size=server.gpus,
        attn_dp_size=ranks > 1 and ranks,
        ep_size=(ranks > 1 or expert_shard(server) % FP8_BLOCK) and server.gpus,
        moe_dense_tp_size=int(ranks > 1 and server.tp == 1),
        enable_dp_lm_head=ranks > 1,
        quantization=checkpoint.quantised and "fp8",
        dtype=server.dtype == "fp16" and "float16",
        kv_cache_dtype={"fp8": "fp8_e4m3", "bf16": "bf16"}.get(server.kv_dtype),
        context_length=deployment.max_model_len,
        mem_fraction_static=limits.memory_share,
        max_total_tokens=deployment.gpu_blocks
        and layouts_of(deployment, log_block_tokens)[pool.role == "decode"].gpu_cache_tokens,
        page_size=page,
        chunked_prefill_size=limits.step_tokens * ranks,
        # With this flag SGLang captures a CUDA graph for so many requests, so its default is left unsaid.
        max_running_requests=(deployment.max_num_seqs or pool.speculation) and limits.sequences * ranks,
        disable_radix_cache=not deployment.prefix_caching,
        disable_overlap_schedule=deployment.scheduling == "sync",
        scheduler_recv_interval=deployment.scheduler_recv_interval > 1 and deployment.scheduler_recv_interval,
        disaggregation_mode=pool.role != "both" and pool.role,
    )
    words += _speculation_flags(pool) + _hicache_flags(deployment, tiers, server.gpus)
    folder, size_bytes = next(iter(tiers.files.items()), ("", 0))
    environment = {
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": int(
            0 < server.model.context_tokens < deployment.context_tokens
        ),
        "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": folder,
        "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": int(size_bytes / server.gpus),
    }
    notes = ["# Set DRAFTER to the drafter's checkpoint."] * (variable("DRAFTER") in words)
    notes += ["# HiCache takes one storage tier, and only the first is set here."] * (len(tiers.files) > 1)
    notes += ["# HiCache stages each transfer in host memory, which is not priced."] * (
        "buffer_only" in words
    )
    spread = (
        flags(nnodes=nodes, node_rank=str(node), dist_init_addr=f"{variable('HEAD')}:20000") * (nodes > 1)
        for node in range(nodes)
    )
    return [*notes, *tiers.notes, *(command([*words, *more], **environment) for more in spread)]
