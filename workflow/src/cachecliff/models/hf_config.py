"""Read an architecture from the keys of a Hugging Face `config.json`, or refuse it."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cachecliff.errors import InputError
from cachecliff.models.architecture import Architecture, Part, Precision, Weights
from cachecliff.models.feed_forward import feed_forward_of, is_gated
from cachecliff.models.keys import Keys
from cachecliff.models.layers import layers_of
from cachecliff.models.mixers import mixer_of
from cachecliff.models.precision import PLAIN, Format, Quantisation
from cachecliff.wording import that_hold

# Keys that change what is cached in a way that the sums do not follow.
_UNKNOWN_CACHE = re.compile(
    "is_encoder_decoder|encoder_layers|cross_attention_layers|add_cross_attention|kv_reuse|use_cla"
    "|^(?!num_kv_shared_layers).*kv_shar|^(?!hybrid_layer_pattern).*layer_pattern|^(?!linear_attn_config).*attn_config"
    "|^(?!sparse_attention_(config|freq)$).*sparse_attention|^swa_(?!.*(heads|head_dim|rope_theta)$)"
    "|block_types|attention_types|attention_layers|blocksparse|heads_per_layer|num_kv_heads_per|full_attn_idxs"
    "|mamba_d_ssm|local_attention|attention_window|dense_attention_every|total_ut_steps|zero_expert"
)
_GENERATES_TEXT = re.compile("CausalLM|LMHead|ConditionalGeneration|ChatGLM|Chat|^..NemotronH_")
_ENCODER = re.compile("bert|electra|mpnet|^vit|clip|wav2vec|^esm|^ernie$|big_bird|data2vec|roformer|xmod")
# Their keys look ordinary, but their code gives them another meaning.
_MISLEADING_FAMILY = re.compile(
    "jetmoe|doge|lfm[23].*|qwen|qwen4(?!_exp).*|deepseek_v4[2-9].*|step5.*|inkling.*|hy_v4.*|minimax"
)


def _check_family(config: Mapping[str, Any], keys: Keys) -> None:
    classes = str(config.get("architectures") or "CausalLM")
    if _ENCODER.search(keys.family):
        keys.refuse(f"{keys.family} is not a decoder-only language model")
    if not _GENERATES_TEXT.search(classes):
        keys.refuse(
            f"by its `architectures`, {keys.family or classes} is not a decoder-only language model. If it "
            "holds one, give a config with that part's keys alone"
        )
    if _MISLEADING_FAMILY.fullmatch(keys.family):
        keys.refuse(f"the sums do not cover the {keys.family} family")
    if key := keys.any_set(_UNKNOWN_CACHE):
        keys.refuse(f"the sums do not cover {key}")
    if any(kind != 1 for kind in keys.listed("attn_type_list")):
        keys.refuse("the sums do not cover attn_type_list")
    values = keys.values
    if keys.section("sparse_attention_config") and "sparse_attention_freq" not in values:
        keys.refuse(
            "its sparse_attention_config has no sparse_attention_freq, to say which layers are sparse"
        )
    if "dsa_config" in values and "dsa_layers" not in values:
        keys.refuse("its dsa_config has no dsa_layers, to say which layers are sparse")
    if "index_topk" not in values and (key := keys.any_set(re.compile("^indexer_"))):
        keys.refuse(f"it has {key} but no index_topk")
    if keys.family.startswith("deepseek_v41") and not (
        "kv_source_layer_ids" in values and "index_source_layer_ids" in values
    ):
        keys.refuse("it needs both kv_source_layer_ids and index_source_layer_ids")
    if keys.family.startswith("mimo_v2") and "swa_num_key_value_heads" not in values:
        keys.refuse("it has no swa_num_key_value_heads, and this family's window layers have their own count")
    if keys.family.startswith("deepseek_v4") and not values.keys() & {"compress_ratios", "layer_types"}:
        keys.refuse("it has no compress_ratios")
    counted = values.keys() & {"num_experts", "block_configs", "enable_moe_block"}
    if not counted and (key := keys.any_set(re.compile("expert|moe_|ffn_config"))):
        keys.refuse(f"it has {key} but no count of experts")


def _vision_params(keys: Keys) -> int:
    """The tower's transformer layers, or zero if its keys are not the usual ones."""
    tower = keys.values.get("vision_config")

    def first(*names: str) -> int:
        found = (tower.get(name) for name in names) if isinstance(tower, Mapping) else ()
        return next((value for value in found if type(value) is int and 0 < value < 100_000), 0)

    width = first("vt_hidden_size", "embed_dim", "hidden_size", "width")
    inner = first("vt_intermediate_size", "intermediate_size") or 4 * width
    gated = re.search("silu|gemma4", str(tower))
    depth = first("vt_num_hidden_layers", "num_hidden_layers", "depth", "layers")
    return depth * width * (4 * width + (3 if gated else 2) * inner)


def _part(matrix: str) -> Part:
    block = matrix.partition(".")[0]
    return (
        "experts"
        if block == "experts"
        else "mlp"
        if block in ("mlp", "shared_experts", "latent")
        else "attention"
    )


def _assumptions(keys: Keys) -> list[str]:
    values = keys.values
    notes = {
        "A missing qk_nope_head_dim or v_head_dim is taken to be 128. It affects times, not the KV size.": (
            "kv_lora_rank" in values and not {"qk_nope_head_dim", "v_head_dim"} <= values.keys()
        ),
        "The config has no vocab_size, so the embedding and the output head are left out.": (
            not keys.number("vocab_size", 0)
        ),
        "The config has no hidden_act, so the MLP is taken to be gated, as in Llama.": is_gated(keys)
        and not (keys.family or values.keys() & {"hidden_act", "hidden_activation"}),
        "The n-gram embedding tables are left out of the weights, because vLLM keeps them in host memory.": (
            values.get("engram_layer_ids") or values.get("ple_layer_ids")
        ),
        "The vision tower's size could not be read, so its weights are left out.": (
            values.get("vision_config") and not _vision_params(keys)
        ),
    }
    return list(that_hold(notes))


def architecture_from(
    config: object, name: str, place: str, sidecar: Mapping[str, Any] | None = None
) -> Architecture:
    """`place` names the file in errors. `sidecar` is the checkpoint's hf_quant_config.json."""
    if not isinstance(config, Mapping):
        raise InputError(f"{place}: not a model's config.json: it holds no JSON object.")
    keys = Keys(config, place)
    _check_family(config, keys)
    layers = layers_of(keys)
    mixers, mlps = list(map(mixer_of, layers)), list(map(feed_forward_of, layers))
    caches = Counter(cache for mixer in mixers for cache in mixer.caches)
    if all(cache.borrows for cache in caches):
        keys.refuse("it has no attention layer, so no KV cache")
    states = Counter(mixer.recurrent for mixer in mixers if mixer.recurrent)
    if len(states) > 1:
        keys.refuse("its recurrent layers differ in size")

    hidden, quantisation = keys.number("hidden_size"), Quantisation(keys, sidecar or {})
    params: Counter[tuple[Part, Format]] = Counter()
    blocks = 0
    for index, (mixer, mlp) in enumerate(zip(mixers, mlps, strict=True)):
        for matrix, size in (mixer.matrices | mlp.matrices).items():
            if not size:
                continue
            part, form = _part(matrix), quantisation.format_of(index, matrix)
            params[part, form] += size
            if quantisation.block and form != PLAIN and part == "mlp" and matrix.endswith(".down_proj"):
                whole, rest = divmod(size // hidden, quantisation.block)
                blocks = math.gcd(blocks, 1 if rest else whole)
    quantised: Counter[str] = Counter()
    for (_, form), size in params.items():
        quantised[form.dtype] += size * (form != PLAIN)
    head = keys.number("vocab_size", 0) * hidden
    per_layer = keys.number("vocab_size_per_layer_input", 0) * keys.number("hidden_size_per_layer_input", 0)
    params["head", quantisation.head] = head
    params["embedding", PLAIN] = (0 if keys.values.get("tie_word_embeddings") else head) + per_layer * len(
        layers
    )
    params["vision", PLAIN] = _vision_params(keys)

    # Where layers differ in their experts, the commonest kind stands for all in the times. The weights are exact.
    routed = Counter(mlp.experts for mlp in mlps if mlp.experts)
    dtype = max(+quantised, key=quantised.__getitem__, default="bf16") if quantisation.known else ""
    source = quantisation.source if quantisation.method else ""
    return Architecture(
        name=name,
        layers=len(layers),
        hidden_size=hidden,
        attention=tuple(replace(cache, layers=count) for cache, count in caches.items()),
        recurrent=next((replace(state, layers=count) for state, count in states.items()), None),
        experts=replace(routed.most_common(1)[0][0], layers=routed.total()) if routed else None,
        weights=tuple(Weights(part, size, *form) for (part, form), size in params.items() if size),
        precision=Precision(
            dtype,
            quantisation.method,
            source,
            quantisation.kv_dtype,
            quantisation.kv_source,
            quantisation.block,
            blocks,
        ),
        mlp_activations=sum(mlp.activations for mlp in mlps),
        assumptions=(*_assumptions(keys), *quantisation.notes),
        context_tokens=context if type(context := keys.values.get("max_position_embeddings")) is int else 0,
        compressor_bytes=sum(mixer.compressor_bytes for mixer in mixers),
        wide_norms=keys.values.get("model_type") in ("minimax_m2", "olmo2", "olmo3", "olmoe"),
        is_gpt_oss=keys.values.get("model_type") == "gpt_oss",
    )
