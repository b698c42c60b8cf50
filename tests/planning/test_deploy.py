"""The printed settings, as bash runs them. `make soak` also takes them through the engines' own start-up code."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from cachecliff.planning import deploy
from cachecliff.simulator import generated
from cachecliff.simulator.spec import deployment_of

ENGINES = Path(__file__).with_name("engines")
DENSE, MOE = str(ENGINES / "dense"), str(ENGINES / "moe")
WORKLOAD = generated([2000] * 4, 200, concurrency=1)
VARIABLES = {
    "MODEL": DENSE,
    "DRAFTER": DENSE,
    "HEAD": "127.0.0.1",
    "HOST": "127.0.0.1",
    "SERVERS": "tcp://127.0.0.1:5555,tcp://127.0.0.2:5555",
}
# Each program prints the settings in its environment and then its words, and starts nothing.
RECORDER = "".join(
    f"""{name}() {{ printf '%s\\x1e' "$(env | grep -E '^(VLLM|SGLANG)_'; printf '\\x1f%s' {name} "$@")"; }}\n"""
    for name in ("vllm", "python", "lmcache")
)
KINDS = {
    "plain": {},
    "fp8": {"dtype": "fp8", "kv_dtype": "fp8", "max_model_len": 200_000, "tp": 2},
    "given": {
        "scheduling": "sync",
        "prefix_caching": False,
        "gpu_blocks": 5000,
        "max_num_seqs": 64,
        "gpu_memory_share": 0.8,
    },
    "host": {"tiers": ["ddr=200GB"], "replicas": 3, "routing": "session"},
    "storage": {"tiers": ["nvme=2TB"], "replicas": 2, "routing": "round-robin"},
    "shared": {"tiers": ["ddr=100GB", "nvme=8TB,shared"], "replicas": 4, "routing": "llm-d"},
    "storage and ranks": {"model": MOE, "dp": 8, "tiers": ["ddr=100GB", "nvme=2TB"], "routing": "session"},
    "storage on two nodes": {"tp": 16, "tiers": ["nvme=2TB"]},
    "two nodes": {"tp": 16, "replicas": 2, "routing": "random"},
    "ranks": {"model": MOE, "dp": 8, "routing": "sglang"},
    "ranks on two nodes": {"model": MOE, "dp": 16, "routing": "least-load"},
    "ranks by port": {"model": MOE, "dp": 16, "routing": "llm-d"},
    "split": {"prefill_replicas": 2, "replicas": 3, "prefill_tp": 2, "routing": "sglang"},
    "split with a tier": {"prefill_replicas": 1, "tiers": ["ddr=64GB"], "routing": "least-load"},
    "mtp": {"model": MOE, "tp": 8, "draft_tokens": 2, "tokens_per_step": 2},
    "ngram": {"draft_tokens": 3, "tokens_per_step": 1.5, "drafter": "ngram"},
    "draft model": {"draft_tokens": 3, "tokens_per_step": 2, "drafter": "llama-3.2-1b"},
}


def printed(**keys):
    keys = {"model": DENSE, "gpu": "h100"} | keys
    deployment = deployment_of(keys)
    return deployment, deploy.settings(deployment, WORKLOAD, keys["model"])


def run(lines, variables=VARIABLES):
    """The environment and the words of each command."""
    script = RECORDER + "\n".join(line.replace(" &", "") for line in lines)
    done = subprocess.run(
        ["bash", "-ec", script],
        capture_output=True,
        text=True,
        check=True,
        env=variables | {"PATH": os.defpath},
    )
    records = (record.split("\x1f") for record in done.stdout.split("\x1e")[:-1])
    return [(dict(pair.split("=", 1) for pair in settings.split()), words) for settings, *words in records]


def value(words, flag):
    return words[words.index(flag) + 1]


def commands(**keys):
    return [words for _, words in run(printed(**keys)[1])]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_server_is_told_its_simulated_step(engine, kind):
    deployment, lines = printed(engine=engine, **KINDS[kind])
    flag = "--max-num-batched-tokens" if engine == "vllm" else "--chunked-prefill-size"
    told = {int(value(words, flag)) for _, words in run(lines) if flag in words}
    assert told == {
        pool.max_num_batched_tokens * (pool.ranks if engine == "sglang" else 1) for pool in deployment.pools
    }


def test_an_engines_own_settings_are_printed_only_if_they_were_given():
    (words,) = commands(model="gpt-oss-120b", moe_backend="marlin", max_cudagraph_capture_size=2048)
    assert (value(words, "--moe-backend"), value(words, "--max-cudagraph-capture-size")) == ("marlin", "2048")
    assert (
        value(commands(engine="sglang", scheduler_recv_interval=30)[0], "--scheduler-recv-interval") == "30"
    )
    assert not {"--moe-backend", "--max-cudagraph-capture-size"} & set(commands(model="gpt-oss-120b")[0])
    assert "--scheduler-recv-interval" not in commands(engine="sglang")[0]


def test_the_context_is_fitted_to_the_cache_unless_it_was_given():
    assert value(commands(model="llama-3.1-8b", gpu="l4")[0], "--max-model-len") == "-1"
    ((environment, words),) = run(printed(max_model_len=200_000)[1])
    assert value(words, "--max-model-len") == "200000" and environment == {
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"
    }


def test_a_hybrid_model_gets_no_more_sequences_than_a_real_server_had_blocks():
    assert int(value(commands(model="nemotron-3-super", dtype="fp8", tp=2)[0], "--max-num-seqs")) <= 524


def test_the_weights_are_of_the_planned_type():
    words = commands(model="qwen3-32b", dtype="fp8")[0]
    assert words[2] == "Qwen/Qwen3-32B" and value(words, "--quantization") == "fp8"
    assert "--quantization" not in commands(model="deepseek-v3", gpu="h200", tp=8)[0]
    lines = printed(model="qwen3-32b", dtype="int4")[1]
    assert "Set MODEL to the model's int4 checkpoint" in lines[0] and run(lines)[0][1][2] == DENSE
    with pytest.raises(subprocess.CalledProcessError):
        run(lines, {})


def test_fp8_experts_that_do_not_split_into_whole_blocks_are_spread_whole():
    assert value(commands(model="minimax-m2.5", tp=8, engine="sglang")[0], "--ep-size") == "8"
    assert "--ep-size" not in commands(model="minimax-m2.5", tp=4, gpu="h200", engine="sglang")[0]


def test_a_replica_on_two_nodes_has_a_line_for_each():
    first, second = commands(model="llama-3.1-405b", tp=16)
    assert [value(words, "--node-rank") for words in (first, second)] == ["0", "1"]
    assert value(first, "--nnodes") == "2" and "--headless" in second and "--headless" not in first
    first, second = commands(model="deepseek-v3", dp=16, routing="least-load")
    assert value(first, "--data-parallel-size-local") == value(second, "--data-parallel-start-rank") == "8"


def test_a_router_is_told_of_the_ranks_only_if_it_was_simulated_to_name_them():
    assert value(commands(model=MOE, dp=8, routing="sglang")[-1], "--intra-node-data-parallel-size") == "8"
    assert "--dp-aware" in commands(model=MOE, dp=8, routing="session", engine="sglang")[-1]
    words = commands(model=MOE, dp=8, replicas=2, routing="round-robin")[-1]
    assert words[3:] == [
        "--policy",
        "round_robin",
        "--worker-urls",
        "http://replica-1:8000",
        "http://replica-2:8000",
    ]


def test_the_host_tier_is_divided_as_each_engine_counts_it():
    _, lines = printed(model=MOE, dp=8, tiers=["ddr=800GiB"], routing="least-load")
    assert value(run(lines)[0][1], "--kv-offloading-size") == "100" and "--shm-size 801g" in "".join(lines)
    assert value(commands(tp=4, tiers=["ddr=800GB"], engine="sglang")[0], "--hicache-size") == "200"


def test_the_writers_of_shared_storage_cannot_overfill_it():
    keys = {"tiers": ["nvme=4096GiB,shared"], "replicas": 4, "tp": 16, "routing": "least-load"}
    assert json.loads(value(commands(**keys)[0], "--l2-adapter"))["max_capacity_gb"] == 4096 / 8
    environment, _ = run(printed(engine="sglang", **keys)[1])[0]
    assert int(environment["SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE"]) == 4096 * 2**30 // 64


def test_llm_d_is_told_to_remember_what_a_tier_holds():
    line = printed(tiers=["ddr=128GiB"], replicas=2, routing="llm-d")[1][-1]
    config = json.loads(value(run([line, 'python --config-text "$EPP_CONFIG"'])[0][1], "--config-text"))
    assert config["plugins"][0]["parameters"]["lruCapacityPerServer"] == 128 * 2**30 // 131_072 // 64
    assert [plugin["weight"] for plugin in config["schedulingProfiles"][0]["plugins"]] == [3, 2, 2]
    assert "lruCapacity" not in printed(tiers=["ddr=128GiB"], replicas=2, routing="llm-d-hbm")[1][-1]


def test_a_folder_with_shell_syntax_in_its_name_stays_one_word(tmp_path):
    folder = tmp_path / "my $(model) 'a'\n; b"
    folder.mkdir()
    (folder / "config.json").write_bytes(Path(DENSE, "config.json").read_bytes())
    assert commands(model=str(folder / "config.json"))[0][:3] == ["vllm", "serve", str(folder)]


@pytest.mark.parametrize(("engine", "lmcache"), [("vllm", False), ("vllm", True), ("sglang", False)])
def test_the_engines_own_code_accepts_every_kind_of_command(engine, lmcache, only_in_soak):
    """`make soak` installs the engines there, with the older vLLM that LMCache needs in a folder of its own."""
    home = Path(os.environ["CACHECLIFF_ENGINES"])
    fleets = {kind: printed(engine=engine, **keys) for kind, keys in KINDS.items()}
    cases = [
        (kind, deployment, command)
        for kind, (deployment, lines) in fleets.items()
        if deployment.uses_lmcache == lmcache
        for command in run(lines)
    ]
    done = subprocess.run(
        [home / "bin/python", ENGINES / "start.py"],
        input=json.dumps([command for _, _, command in cases]),
        env=os.environ | ({"PYTHONPATH": str(home / "for-lmcache")} if lmcache else {}),
        capture_output=True,
        text=True,
        check=True,
    )
    answers = json.loads(done.stdout.splitlines()[-1])
    errors = [
        f"{kind}: {answer['error']}"
        for (kind, *_), answer in zip(cases, answers, strict=True)
        if "error" in answer
    ]
    assert not errors, "\n".join(errors)
    for (kind, deployment, _), answer in zip(cases, answers, strict=True):
        pools = deployment.pools
        if "step_tokens" in answer:
            wanted = [
                (pool.max_num_batched_tokens, pool.server.gpus, deployment.draft_tokens) for pool in pools
            ]
            assert (answer["step_tokens"], answer["gpus"], answer["drafts"]) in wanted, kind
        if "workers" in answer:
            assert answer["workers"] == sum(pool.replicas for pool in pools), kind
        if lmcache and "connector" in answer:
            assert answer["connector"].startswith("lmcache."), kind
