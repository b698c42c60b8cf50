"""The lines that start a fleet's router."""

from cachecliff.planning.deploy.shell import command, flags, needs_router, under_dynamo
from cachecliff.simulator.kernel.routers import cache_aware, llm_d
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import Deployment, Pool

VERSIONS = {"llm-d": "0.10.0", "ai-dynamo": "1.6.1", "sglang-router": "0.3.2", "vllm-router": "0.1.17"}
_PORTS = {"vllm": 8000, "sglang": 30000}
_SCORERS = {
    "prefix-cache-scorer": llm_d.PREFIX_WEIGHT,
    "queue-scorer": llm_d.QUEUE_WEIGHT,
    "kv-cache-utilization-scorer": llm_d.USE_WEIGHT,
}


def _llm_d(deployment: Deployment, log_block_tokens: int | None) -> list[str]:
    """Left to itself it would remember what HBM holds, and forget the prompts that a tier still has."""
    pools = deployment.pools
    plugins: list[dict[str, object]] = [{"type": name} for name in _SCORERS]
    if deployment.routing == "llm-d" and any(not tier.shared for tier in deployment.tiers):
        blocks = llm_d.remembered_tokens(layout_of(deployment, log_block_tokens), True) // llm_d.BLOCK_TOKENS
        sizes = {"autoTune": False, "blockSizeTokens": llm_d.BLOCK_TOKENS, "lruCapacityPerServer": blocks}
        plugins.insert(0, {"type": "approx-prefix-cache-producer", "parameters": sizes})
    scorers = [{"pluginRef": name, "weight": round(weight)} for name, weight in _SCORERS.items()]
    profiles = [{"name": "default", "plugins": scorers}]
    if len(pools) > 1:
        decider = "always-disagg-pd-decider"
        plugins += [{"type": name} for name in ("prefill-filter", "decode-filter", decider)]
        plugins.append({"type": "disagg-profile-handler", "parameters": {"deciders": {"prefill": decider}}})
        profiles = [
            {"name": pool.role, "plugins": [{"pluginRef": f"{pool.role}-filter"}, *scorers]} for pool in pools
        ]
    config = {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": plugins,
        "schedulingProfiles": profiles,
    }
    notes = [f"# Route with llm-d {VERSIONS['llm-d']}, and give its endpoint picker this as --config-text."]
    notes += ["# Label the pods llm-d.ai/role=prefill or decode, and give the decode pods its sidecar."] * (
        len(pools) > 1
    )
    notes += [
        "# Each data-parallel rank must be an endpoint of its own: list its port in targetPorts."
    ] * any(pool.ranks > 1 for pool in pools)
    return [*notes, command([], EPP_CONFIG=flags(text=config)[1])]


def _hosts(deployment: Deployment, pool: Pool) -> str:
    """As bash expands it."""
    numbers = f"{{1..{pool.replicas}}}" if pool.replicas > 1 else "1"
    return f"http://{'replica' if pool.role == 'both' else pool.role}-{numbers}:{_PORTS[deployment.engine]}"


def _own_router(deployment: Deployment) -> list[str]:
    """Only an engine's own router can name its ranks and join its pools."""
    routing, pools, sglang = deployment.routing, deployment.pools, deployment.engine == "sglang"
    package, is_split = f"{deployment.engine}-router", len(pools) > 1
    names_rank = routing not in ("least-load", "round-robin", "random")
    ranks = {pool.ranks for pool in pools}
    words = ["python", "-m", f"{deployment.engine}_router.launch_router"]
    notes = [f"# Route with {package} {VERSIONS[package]}, naming your own hosts."]
    if routing in ("sglang", "vllm", "prefix-affinity") and routing != deployment.engine:
        nearest = "session" if routing == "prefix-affinity" else deployment.engine
        notes.append(
            f"# It has no exact --routing {routing}. To simulate this line, give --routing {nearest}."
        )
    if routing in ("session", "prefix-affinity"):
        words += flags(
            policy="manual" if sglang else "sticky_least_loaded", assignment_mode=sglang and "min_group"
        )
        notes.append(
            f"# Clients must name each conversation in the header {'X-SMG-Routing-Key' if sglang else 'X-Session-ID'}."
        )
    elif routing in ("sglang", "vllm", "least-load"):
        # No match is above a threshold of 1, so then the least loaded always gets the request.
        words += flags(policy="cache_aware", cache_threshold=cache_aware.MATCH_SHARE if names_rank else 1)
    else:
        words += flags(policy=routing.replace("-", "_"))
    if names_rank and ranks != {1}:
        words += flags(dp_aware=True) if sglang else flags(intra_node_data_parallel_size=min(ranks))
        notes += ["# It takes one data-parallel size, so it cannot reach every rank of the larger pool."] * (
            len(ranks) > 1 and not sglang
        )
    if not is_split:
        return [*notes, f"{command(words)} --worker-urls {_hosts(deployment, pools[0])}"]
    words += flags(pd_disaggregation=sglang, vllm_pd_disaggregation=not sglang)
    return [
        *notes,
        " ".join([command(words), *(f"--{pool.role}={_hosts(deployment, pool)}" for pool in pools)]),
    ]


def lines(deployment: Deployment, log_block_tokens: int | None) -> list[str]:
    routing, is_split = deployment.routing, len(deployment.pools) > 1
    by_load = routing in ("least-load", "round-robin", "random")
    if not needs_router(deployment) or (by_load and not is_split and deployment.replicas == 1):
        return []
    if under_dynamo(deployment):
        return [
            f"# Route with Dynamo {VERSIONS['ai-dynamo']}. It pins vLLM 0.31.0 and SGLang 0.5.21, "
            "whose rules and flags can differ.",
            command(["python", "-m", "dynamo.frontend", *flags(router_mode="kv")]),
        ]
    if routing.startswith("llm-d"):
        return _llm_d(deployment, log_block_tokens)
    if routing == "least-load" and not is_split:
        return [
            "# Route with any load balancer that picks the fewest open requests, such as nginx with least_conn."
        ]
    return _own_router(deployment)
