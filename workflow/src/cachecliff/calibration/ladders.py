"""Published open loops and runs with a tier on and off, rebuilt from what their pages say of the workload."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.calibration.published import VLLM_MEMORY_SHARE
from cachecliff.documents import Row, read_table
from cachecliff.serving.server import Server
from cachecliff.simulator import Deployment, Run, Workload, generated, simulate
from cachecliff.simulator.spec import deployment_of

PROMPTS_PER_GROUP, BLOCK_TOKENS = 5, 128
DRAWS = 5
"""The sources do not give their random arrivals and order. One draw moves a gain by up to ten points."""
STAGE_S, DRAIN_S = 60.0, 2000.0
"""A stage starts on an idle fleet with a warm cache."""
WARM_UP = (15.0, 50.0)
"""The rate and the seconds with which the routing ladders start."""
_ROUTERS = {
    "random": "random",
    "round-robin": "round-robin",
    "load-scheduling": "least-load",
}
"""Every other ladder was routed by llm-d's scorers."""
_GUIDE_SHARES = {"llmd-precise": 0.95, "llmd-gpt-oss": 0.92}
"""Of HBM, from the manifests of llm-d's guides. The second sets none, and vLLM's default is 0.92 from 0.21 on."""
QWEN_GROWTH = 1.053
"""Before May 2026 inference-perf sent the text of random token ids, which Qwen cuts into this many times as many.

Measured on 60 such prompts. With gpt-oss's tokenizer the same method turns 16,256 tokens into 16,754, where the
published run counted 16,755.
"""
_GROWN = ("llmd-route73", "llmd-tier-vllm")
"""The first is from 2025. The second's throughput at a light load is more than its stated lengths could give."""
FIGURES = ("ttft_mean_s", "ttft_p90_s", "tpot_mean_s", "tokens_per_s")

Stages = tuple[tuple[float, float], ...]


@dataclass(frozen=True, eq=False)
class Arm:
    """One side of a published comparison. `stages` has each request's, and `measured` the `FIGURES` of each.

    A throughput is in whatever tokens the source counts, so only its ratio between two arms is compared.
    """

    source: str
    name: str
    deployment: Deployment
    draws: Sequence[Workload]
    stages: NDArray[np.float64]
    measured: dict[float, dict[str, float]]
    base: str = ""
    """The arm that lacks this one's last tier."""
    fitted: tuple[float, ...] = ()
    """The stages whose times the shipped constants are fitted to: those that depend least on the router."""

    @property
    def server(self) -> Server:
        assert self.deployment.server
        return self.deployment.server

    def predicted(self, deployment: Deployment) -> dict[float, dict[str, float]]:
        """Each figure is the median over the draws."""
        with ThreadPoolExecutor() as pool:
            runs = list(pool.map(partial(simulate, deployment), self.draws))
        medians = (np.median([self._figures(run, stage) for run in runs], axis=0) for stage in self.measured)
        return {
            stage: dict(zip(FIGURES, own.tolist(), strict=True))
            for stage, own in zip(self.measured, medians, strict=True)
        }

    def _figures(self, run: Run, stage: float) -> tuple[float, ...]:
        own = (self.stages[run.source] == stage) & run.served
        ttft_s = (run.first_token_s - run.arrival_s)[own]
        span_s = run.finish_s[own].max() - run.arrival_s[own].min()
        rate = (run.prompt_tokens + run.output_tokens)[own].sum() / span_s
        return ttft_s.mean(), float(np.percentile(ttft_s, 90)), run.each_tpot_s[own].mean(), rate


@cache
def _ladder(
    stages: Stages, groups: int, prefix: int, tokens: int, outputs: int
) -> tuple[list[Workload], Any]:
    """inference-perf shuffles its prompts once, and each stage of a rate and a duration cycles through them."""
    counts = [round(rate * seconds) for rate, seconds in stages]

    def drawn(seed: int) -> Workload:
        random = np.random.default_rng(seed)
        times_s = [
            n * DRAIN_S + np.sort(random.uniform(0, stages[n][1], count)) for n, count in enumerate(counts)
        ]
        order = random.permutation(groups * PROMPTS_PER_GROUP)
        prompt = np.concatenate([np.resize(order, count) for count in counts])
        prefixes = ((prompt // PROMPTS_PER_GROUP, prefix), (prompt, tokens))
        lengths = np.full(len(prompt), tokens)
        return generated(lengths, outputs, np.concatenate(times_s), None, prefixes, BLOCK_TOKENS, "exact")

    rates = [0.0 if stage == WARM_UP else stage[0] for stage in stages]
    return list(map(drawn, range(DRAWS))), np.repeat(rates, counts)


def _measured(figures: dict[str, float], outputs: int) -> dict[str, float]:
    """The sources give no TPOT for a stage, but it follows from the mean times to the first token and the last."""
    if "e2e_mean_s" in figures:
        figures = figures | {"tpot_mean_s": (figures["e2e_mean_s"] - figures["ttft_mean_s"]) / (outputs - 1)}
    rates = [figures[name] for name in ("total_tok_s", "input_tok_s", "output_tok_s") if name in figures]
    figures = figures | dict(zip(["tokens_per_s"], rates, strict=False))
    return {name: figures[name] for name in FIGURES if name in figures}


def _with_cache(deployment: Deployment, tokens: float) -> Deployment:
    return replace(deployment, gpu_blocks=int(tokens) // BLOCK_TOKENS + 1)


def _llmd_arm(rows: list[Row], seconds_at: dict[float, float]) -> Arm:
    first, rates = rows[0], [row.number("rate_rps") for row in rows]
    tiered, engine = first.text("set") == "llmd-tier", first.text("engine").lower()
    stages = tuple([WARM_UP] * (not tiered) + [(r, STAGE_S if tiered else seconds_at[r]) for r in rates])
    groups, prefix, tokens, outputs = (
        int(first.number(name))
        for name in ("prefix_groups", "prefix_tokens", "input_tokens", "output_tokens")
    )
    routing = next((ours for word, ours in _ROUTERS.items() if word in first.cells["router"]), "llm-d")
    keys: dict[str, Any] = {name: first.text(name) for name in ("model", "gpu", "tp", "replicas")}
    keys |= {"engine": engine, "routing": routing, "gpu_memory_share": _GUIDE_SHARES.get(first.text("set"))}
    if offloads := first.text("offload") == "cpu":
        keys["tiers"] = ["ddr=200GiB" if engine == "vllm" else "ddr=400GB"]  # --hicache-size is for each GPU.
    deployment = deployment_of(keys)
    if first.cells["gpu_kv_tokens_per_replica"]:
        deployment = _with_cache(deployment, first.number("gpu_kv_tokens_per_replica"))
    measured = {}
    for rate, row in zip(rates, rows, strict=True):
        given = {
            name: row.number(name)
            for name, cell in row.cells.items()
            if cell and name.endswith(("_ms", "tok_s"))
        }
        seconds = {
            name.removesuffix("ms") + "s": x / 1e3 for name, x in given.items() if name.endswith("_ms")
        }
        measured[rate] = _measured(given | seconds, outputs)
    source, name = first.text("set"), first.cells["router"].partition("-scheduling")[0]
    if tiered:
        source, name = f"{source}-{engine}", "on" if offloads else "off"
    elif source == "llmd-precise":
        name = "round-robin" if routing == "round-robin" else "precise"
    if source in _GROWN:
        prefix, tokens = round(prefix * QWEN_GROWTH), round(tokens * QWEN_GROWTH)
    return Arm(
        source,
        name,
        deployment,
        *_ladder(stages, groups, prefix, tokens, outputs),
        measured,
        "off" * offloads,
        tuple(rates[1:]) * tiered,
    )


def llmd_arms(path: Path) -> Iterator[Arm]:
    """A routing ladder that does not state how long its stages last is taken to match the one that does."""
    rows = read_table(path, ("set", "router", "offload", "rate_rps", "ttft_p90_ms"))
    seconds_at = {row.number("rate_rps"): row.number("duration_s") for row in rows if row.cells["duration_s"]}

    def name(row: Row) -> list[str]:
        return [row.cells[column] for column in ("set", "engine", "router", "offload")]

    return (_llmd_arm(list(stages), seconds_at) for _, stages in groupby(sorted(rows, key=name), name))


def _rounds(clients: int, rounds: int, tokens: int, at_once: int, seed: int) -> Workload:
    """SGLang's bench_multiturn: each round adds `tokens` to every client's prompt, in a random order."""
    random = np.random.default_rng(seed)
    client = np.concatenate([random.permutation(clients) for _ in range(rounds)])
    lengths = np.repeat(np.arange(1, rounds + 1) * tokens, clients)
    return generated(lengths, 1, None, at_once, [(client, rounds * tokens)], BLOCK_TOKENS, "exact")


def offload_arms(path: Path) -> Iterator[Arm]:
    """Of the comparisons whose pages give enough to rebuild them. docs/step-time.md names the others."""
    table: dict[tuple[str, str], dict[str, dict[str, float]]] = {}
    for row in read_table(path, ("set", "arm", "stage", "metric", "value")):
        stages = table.setdefault((row.text("set"), row.text("arm")), {})
        stages.setdefault(row.text("stage"), {})[row.text("metric")] = row.number("value")

    def arms(source: str, keys: dict[str, Any], tiers: dict[str, Sequence[str]]) -> Iterator[tuple[Any, ...]]:
        for base, name in zip(["", *tiers], tiers, strict=False):
            yield name, deployment_of(keys | {"tiers": tiers[name]}), table[source, name], base

    # The stated 16,256 tokens grew to 16,755 when the text was tokenised again. The page names no router. Its
    # hit rate of 59% with the tier is that of llm-d's default, which remembers only what HBM holds.
    keys = {
        "model": "gpt-oss-120b",
        "gpu": "h100",
        "replicas": 16,
        "max_num_seqs": 512,
        "gpu_memory_share": _GUIDE_SHARES["llmd-gpt-oss"],
        "routing": "llm-d-hbm",
    }
    ladder = _ladder(tuple((float(r), STAGE_S) for r in range(5, 45, 5)), 250, 16_490, 16_755, 256)
    for name, deployment, stages, base in arms("llmd-gpt-oss", keys, {"off": [], "on": ["ddr=100GiB"]}):
        measured = {float(stage): _measured(given, 256) for stage, given in stages.items() if stage != "all"}
        yield Arm("llmd-gpt-oss", name, deployment, *ladder, measured, base, () if base else (5.0, 10.0))

    # Lustre's size and bandwidth are not stated, so it is taken to be no limit.
    keys = {
        "model": "qwen3-32b",
        "gpu": "h100",
        "tp": 2,
        "replicas": 8,
        "engine": "sglang",
        "routing": "llm-d",
    }
    for size, groups, part in (
        ("128GB", 250, "64GiB-250groups"),
        ("400GB", 250, "200GiB-250groups"),
        ("400GB", 1000, "1000groups"),
    ):
        source, host = f"llmd-sglang-lustre-{part}", f"ddr={size}"
        tiers = {"cpu": [host], "cpu+lustre": [host, "storage=100TB,shared,bandwidth=1TB/s"]}
        for name, deployment, stages, base in arms(source, keys, dict(tiers)):
            measured = {float(stage): _measured(given, 256) for stage, given in stages.items()}
            rates = sorted({5.0, 10.0, *measured})
            ladder = _ladder(tuple((rate, STAGE_S) for rate in rates), groups, 16_000, 16_256, 256)
            yield Arm(source, name, _with_cache(deployment, 321_856), *ladder, measured, base)

    # The host tier is twice the GPU's cache, and the pool is remote memory behind SGLang's interface to storage.
    # Mooncake keeps its 80 GiB from 90 to 95% full. A tenth round would pass the model's context.
    below = ["ddr=38GB", "storage=74GiB,bandwidth=50GB/s", "nvme=14TB,bandwidth=27GB/s"]
    keys = {"model": "qwen3-8b", "gpu": "a100-40gb", "engine": "sglang"}
    rounds = [_rounds(20, 9, 4096, 4, seed) for seed in range(DRAWS)]
    depths = {name: below[:depth] for depth, name in enumerate(("gpu", "host", "pool", "nvme"))}
    for name, deployment, stages, base in arms("mooncake-nvme", keys, dict(depths)):
        whole = np.zeros(rounds[0].requests)
        yield Arm("mooncake-nvme", name, deployment, rounds, whole, {0.0: _measured(stages["all"], 1)}, base)


def logged_arms(runs: Path, requests: Path) -> Iterator[Arm]:
    """Four logs of requests, each with the limits that its source states, and without its few shared prefixes."""
    columns = ("run", "arrival_ms", "input_tokens", "output_tokens")
    log = np.array([[row.number(column) for column in columns] for row in read_table(requests, columns)])
    for number, row in enumerate(read_table(runs, ("model", "gpu", "settings")), start=1):
        named = ("model", "gpu", "tp", "max_num_batched_tokens", "max_num_seqs")
        keys = {name: row.text(name).removesuffix(".0") for name in named}
        deployment = deployment_of(
            keys | {"gpu_memory_share": VLLM_MEMORY_SHARE, "dp": 2 if "dp=2" in row.text("settings") else 1}
        )
        if row.cells["gpu_kv_tokens_per_replica"]:
            deployment = replace(
                deployment, gpu_blocks=int(row.number("gpu_kv_tokens_per_replica")) // 16 + 1, block_tokens=16
            )
        _, arrival_ms, prompts, outputs = log[log[:, 0] == number].T
        measured = {
            f"{name}_s": row.number(f"{name}_ms") / 1e3 for name in ("ttft_mean", "ttft_p90", "tpot_mean")
        }
        assert deployment.server
        workload, rate = generated(prompts, outputs, arrival_ms / 1e3), row.number("rate_rps")
        yield Arm(
            "request-logs",
            deployment.server.title,
            deployment,
            [workload],
            np.full(len(prompts), rate),
            {rate: measured},
        )
