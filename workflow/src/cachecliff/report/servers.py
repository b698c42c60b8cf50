"""What a reader must know of a model on its GPUs: the types used, what the engine stores, and what may mislead."""

from collections.abc import Sequence

import numpy as np

from cachecliff.hardware.specs import Tier
from cachecliff.models.architecture import Numbers
from cachecliff.serving.server import Server
from cachecliff.serving.transfers import is_held_back
from cachecliff.units import show_bytes
from cachecliff.wording import that_hold

ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang", "ideal": "An ideal engine"}


def _past_the_context(server: Server, prompts: Numbers) -> str:
    """A caveat and no refusal, because an engine can stretch the context by scaling the positions."""
    model, longest = server.model, float(np.max(prompts))
    if not 0 < model.context_tokens < longest:
        return ""
    past = f"past {model.name}'s context of {model.context_tokens:,}"
    counted = ""
    if np.size(prompts) > 1:
        counted = f" In all, {np.sum(prompts > model.context_tokens):,} of {np.size(prompts):,} prompts are."
    return (
        f"A prompt of {longest:,.0f} tokens is {past}.{counted} "
        "An engine refuses such a prompt unless the context is extended, and the figures assume that it is."
    )


def _types(server: Server) -> str:
    """Nothing is said of a 16-bit checkpoint that is served as it is."""
    stored = server.model.precision
    if not (stored.method or stored.kv_source) and server.dtype == server.kv_dtype == "bf16":
        return ""
    if server.dtype == stored.dtype:
        weights = f"{server.dtype}, from {stored.source or 'config.json'}"
    else:
        weights = f"{server.dtype} as you asked, not the checkpoint's {stored.dtype or stored.method}"
    others = sorted(
        {w.dtype for w in server.weights if w.part in ("attention", "mlp", "experts")} - {server.dtype}
    )
    if others and server.dtype != "fp16":
        weights += f", with some layers at {' or '.join(others)}"
    if server.kv_dtype != stored.kv_dtype:
        kv = "as you asked"
    else:
        kv = f"from {stored.kv_source}" if stored.kv_source else "by default"
    return f"The weights are {weights}. The KV is {server.kv_dtype}, {kv}."


def _copies(server: Server) -> str:
    storage = server.storage
    if storage.hbm_copies == 1:
        return ""
    in_a_tier = "one" if storage.tier_copies == 1 else storage.tier_copies
    way_out = " Data-parallel attention (--dp in place of --tp) avoids the copies." * bool(
        server.model.experts
    )
    return (
        f"With more GPUs than key-value heads, HBM holds {storage.hbm_copies} copies of the KV. "
        f"{ENGINE_NAMES[server.engine]} keeps {in_a_tier} in a tier.{way_out}"
    )


def _limits_of_reuse(server: Server, prompts: Numbers) -> tuple[str, ...]:
    storage, model, engine = server.storage, server.model, ENGINE_NAMES[server.engine]
    short = int(np.sum(np.less_equal(prompts, storage.hit_tokens)))
    why = ", to hold its recurrent state" if model.recurrent else ""
    lost = f" {short:,} of {np.size(prompts):,} prompts are no longer than that, and never hit." * bool(short)
    notes = {
        f"{engine}'s block for this model is {storage.hit_tokens:,} tokens{why}, and a hit is a whole number of "
        f"blocks.{lost}": storage.hit_tokens > 1,
        f"{engine} keeps window and recurrent layers only where a prompt ends or two prompts part, and can resume "
        "only there. --engine ideal shows the reuse without that limit.": storage.checkpoints,
        "SGLang sets a fixed share of its cache aside for the window layers, so fewer tokens fit. "
        "Its --swa-full-tokens-ratio changes that.": storage.split_pool,
        "SGLang's pools for KV and for recurrent state are counted as one, so fewer prefixes may fit.": (
            server.engine == "sglang" and model.recurrent
        ),
    }
    return that_hold(notes)


def storage_warnings(server: Server | None, tiers: Sequence[Tier]) -> dict[str, object]:
    """A drive's stated bandwidth is not what it is taken to deliver, so the answer says so."""
    if not server:
        return {}
    most = server.constants.storage_bytes_per_s
    return {
        f"Storage is read at no more than {show_bytes(most)}/s for each GPU, as measured engines read it. If yours "
        "does better, give the tier its efficiency=.": any(is_held_back(server, tier) for tier in tiers)
    }


def caveats_of(server: Server, prompt_tokens: Numbers | None = None) -> tuple[str, ...]:
    """With the length of a prompt, or of each prompt of a log, also what those mean for this server."""
    gpu, typical = server.gpu, None if prompt_tokens is None else float(np.percentile(prompt_tokens, 75))
    others = {
        f"Only {gpu.domain_gpus} of these GPUs share the fast link, so the rest are reached over the network.": (
            server.gpus > gpu.domain_gpus
        ),
        "Your calibration did not measure this GPU, engine, kind of model and length of prompt together, so the "
        "shipped constants and range stand.": server.fitted(typical) is not server.calibration,
    }
    notes = (
        "" if prompt_tokens is None else _past_the_context(server, prompt_tokens),
        *server.model.assumptions,
        _types(server),
        _copies(server),
        *(() if prompt_tokens is None else _limits_of_reuse(server, prompt_tokens)),
        *that_hold(others),
    )
    return tuple(filter(None, notes))
