"""The shell lines that start a simulated fleet: its engines, their tiers and their router.

Each limit that the simulation used is printed, so the server is the one simulated whatever its engine's defaults.
`make soak` passes every kind of line through the real parsers. None has run on a GPU.
"""

from cachecliff.planning.deploy import routers, sglang, vllm
from cachecliff.planning.deploy.shell import checkpoint_of, nodes_of
from cachecliff.serving.engines import RESERVE_ERROR, TITLES, reserve_bytes
from cachecliff.simulator import Deployment, Workload
from cachecliff.simulator.spec import Pool

_ENGINES = {"vllm": vllm, "sglang": sglang}


def routers_for(deployment: Deployment) -> tuple[str, ...]:
    """Those worth searching that run in front of the simulated engine, likeliest first."""
    return ("llm-d", "sglang" if deployment.engine == "sglang" else "vllm", "session", "least-load")


def _heading(deployment: Deployment, pool: Pool) -> str:
    assert pool.server
    nodes, job = nodes_of(pool.server), f"{pool.role} " * (pool.role != "both")
    gpus = f"{pool.server.gpus} GPU{'s' * (pool.server.gpus > 1)}"
    heading = f"# Run {pool.replicas} {job}{'replicas, each' if pool.replicas > 1 else 'replica,'} on {gpus}."
    if nodes > 1:
        return f"{heading} A replica spans {nodes} nodes, each with its own line. HEAD is the address of the first."
    return heading + " Give each its own host or container." * (pool.replicas > 1 or pool.role != "both")


def _cautions(deployment: Deployment, pool: Pool, workload: Workload) -> list[str]:
    server, limits, lines = pool.server, pool.limits, []
    assert server
    longest = int((workload.prompt_tokens + workload.output_tokens).max())
    longest = min(longest, deployment.context_tokens or longest)
    if limits.pool_bytes and limits.longest_tokens:
        doubt = RESERVE_ERROR[1] * reserve_bytes(server.gpu) * server.tp / limits.pool_bytes
        if (needed := max(longest, deployment.max_model_len or 0)) > limits.longest_tokens * (1 - doubt):
            lines.append(f"# The cache is tight. Check in the start-up log that it holds {needed:,} tokens.")
    if 0 < server.model.context_tokens < deployment.context_tokens:
        lines.append(
            f"# The model's context is {server.model.context_tokens:,} tokens. Past it, set its RoPE scaling too."
        )
    return lines


def settings(deployment: Deployment, workload: Workload, model: str) -> list[str]:
    """For bash. `model` is the name or path that the user gave. Text that a user typed is only ever quoted."""
    server, engine = deployment.server, _ENGINES.get(deployment.engine)
    if not server or not engine:
        return ["# Settings need a --model, a --gpu, and an --engine of vllm or sglang."]
    checkpoint = checkpoint_of(server, model)
    lines = [f"# For {engine.versions(deployment)}.{checkpoint.note}"]
    if deployment.ttl_s:
        lines.append(
            f"# {TITLES[deployment.engine]} has no setting for --ttl. It keeps a prefix until it is evicted."
        )
    for pool in deployment.pools:
        lines += [_heading(deployment, pool), *_cautions(deployment, pool, workload)]
        lines += engine.lines(deployment, pool, checkpoint, _log_block_tokens(workload))
    return lines + routers.lines(deployment, _log_block_tokens(workload))


def _log_block_tokens(workload: Workload) -> int | None:
    return workload.trace.block_tokens if workload.trace.block_count else None
