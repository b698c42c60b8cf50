"""The number formats of weights and KV, and a model's weights in a format that the user names."""

from dataclasses import replace

from cachecliff.errors import InputError, unknown_name
from cachecliff.models.architecture import Architecture, Weights

# Bits for each weight, and for each activation that it multiplies. NVFP4 has an 8-bit scale for 16 weights,
# MXFP4 one for 32, and INT4 a 16-bit scale for 128 unless the checkpoint gives another group.
FORMATS = {
    "bf16": (16.0, 16),
    "fp16": (16.0, 16),
    "fp8": (8.0, 8),
    "int8": (8.0, 8),
    "nvfp4": (4.5, 4),
    "mxfp4": (4.25, 8),
    "int4": (4.125, 16),
}
KV_DTYPES = ("bf16", "fp16", "fp8")
_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    **dict.fromkeys(("float8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), "fp8"),
    **dict.fromkeys(("w4a16", "awq", "gptq"), "int4"),
}


def _named(kind: str, name: object, known: tuple[str, ...]) -> str:
    plain = str(name).strip().lower().replace("-", "_")
    if (dtype := _SPELLINGS.get(plain, plain)) not in (*known, "auto"):
        raise unknown_name(kind, str(name), known)
    return dtype


def dtype_named(name: object) -> str:
    """`auto` is the checkpoint's own type, and `fp4` its own 4-bit float or else NVFP4."""
    return _named("dtype", name, (*FORMATS, "fp4"))


def kv_dtype_named(name: object) -> str:
    return _named("KV dtype", name, KV_DTYPES)


def resolved_dtype(model: Architecture, dtype: str | None) -> str:
    stored, dtype = model.precision.dtype, dtype_named(dtype or "auto")
    if dtype == "fp4":
        return "mxfp4" if stored == "mxfp4" else "nvfp4"
    if dtype == "auto" and not stored:
        raise InputError(
            f"{model.name}: weights quantised with {model.precision.method!r} cannot be sized. "
            f"Set the dtype to one of {', '.join(FORMATS)} to size the model at that precision."
        )
    return stored if dtype == "auto" else dtype


def resolved_kv_dtype(model: Architecture, kv_dtype: str | None) -> str:
    if (kv_dtype := kv_dtype_named(kv_dtype or "auto")) != "auto":
        return kv_dtype
    if not model.precision.kv_dtype:
        raise InputError(
            f"{model.name}: {model.precision.kv_source}, which cannot be sized. Set the KV dtype to bf16 or fp8."
        )
    return model.precision.kv_dtype


def weights_at(model: Architecture, dtype: str) -> tuple[Weights, ...]:
    """The checkpoint's own type keeps its layout. Another converts the layers as quantisers usually do.

    The head, the embedding and a vision tower stay at 16 bits. At 4 bits, so does the attention of a mixture
    of experts. The MXFP4 experts of gpt-oss stay so at 8 and 16 bits, as they do under the engines' own flags.
    """
    if dtype == model.precision.dtype:
        return model.weights
    four_bit = FORMATS[dtype][0] < 8

    def converted(weights: Weights) -> Weights:
        if weights.part == "experts" and model.precision.method == "mxfp4" and not four_bit:
            return weights
        in_layers = weights.part in ("attention", "mlp", "experts")
        kept = not in_layers or (weights.part == "attention" and four_bit and model.experts)
        to = "bf16" if kept else dtype
        return replace(weights, dtype=to, bits=FORMATS[to][0], activation_bits=FORMATS[to][1])

    return tuple(map(converted, model.weights))
