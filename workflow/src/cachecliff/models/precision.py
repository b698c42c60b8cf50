"""The type of each matrix and of the KV, as a checkpoint's quantisation config states them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cachecliff.models.dtypes import FORMATS
from cachecliff.models.keys import MAX_DIMENSION, Keys
from cachecliff.models.module_names import Modules, blocks_of, spellings

SIDECAR = "hf_quant_config.json"
_LEFT_OUT = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude")
_MODELOPT_LISTS = ("ignore", "exclude_modules", "config_groups")


class Format(NamedTuple):
    dtype: str
    bits: float
    activation_bits: int


def _format(dtype: str) -> Format:
    return Format(dtype, *FORMATS[dtype])


PLAIN = _format("bf16")
_BY_NAME = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "fp8_per_channel_per_token", "fp8_pb_wo"), _format("fp8")),
    **dict.fromkeys(("nvfp4", "nvfp4_awq"), _format("nvfp4")),
    **dict.fromkeys(("mxfp4", "fp4", "w4a8_mxfp4_fp8"), _format("mxfp4")),
    "w4a16_nvfp4": Format("nvfp4", 4.5, 16),
    "mxfp8": Format("fp8", 8.25, 8),
    "int8_pb_wo": Format("int8", 8, 16),
    "w8a8_sq_per_channel": _format("int8"),
    "w4a16_awq": _format("int4"),
    "w4a8_awq": Format("int4", 4.125, 8),
}


class _UnknownError(Exception):
    """A way of quantising that we cannot size. It carries the name."""


def _named(name: object) -> Format:
    if (known := _BY_NAME.get(str(name).lower())) is None:
        raise _UnknownError(name)
    return known


def _described(bits: object, is_float: bool, group: object, activation_bits: object) -> Format:
    size = round(group) if isinstance(group, int | float) and 0 < group < MAX_DIMENSION else 0
    bits, activation_bits = (str(number).removesuffix(".0") for number in (bits, activation_bits))
    names = {
        "8 float": "fp8",
        "8 int": "int8",
        "4 int": "int4",
        "4 float": {16: "nvfp4", 32: "mxfp4"}.get(size),
    }
    if not (dtype := names.get(f"{bits} {'float' if is_float else 'int'}")):
        raise _UnknownError(f"{bits} bits")
    # A scale takes 8 bits beside a float and 16 beside an integer. One for a whole row or tile rounds to nothing.
    scale_bits = (8 if is_float else 16) / size if size else 0
    return Format(dtype, int(dtype[-1]) + scale_bits, {"4": 4, "8": 8}.get(activation_bits, 16))


class _Scheme(NamedTuple):
    """The first rule that covers a matrix gives its format. Then comes `rest`, unless it is left out."""

    rules: list[tuple[Modules, Format]]
    left_out: Modules
    rest: Format | None
    experts: Format | None = None


class Quantisation:
    """`quantization_config` and NVIDIA's hf_quant_config.json. ModelOpt's word comes before the original's."""

    def __init__(self, keys: Keys, sidecar: Mapping[str, Any]) -> None:
        self._keys = keys
        self._patterns: list[str] = []
        inside = keys.section("quantization_config")
        inside = keys.section("quantization", inside) or inside
        beside = keys.section("quantization", sidecar) or sidecar
        modelopt = {**beside, **inside} if inside.get("quant_algo") else beside
        original = inside
        if inside.get("quant_algo"):
            # ModelOpt may have written its own keys into the config of a checkpoint that was FP8 already.
            was_fp8 = inside.get("quant_method") == "fp8"
            original = {key: inside[key] for key in inside if was_fp8 and key not in _MODELOPT_LISTS}
        self.method = str(
            modelopt.get("quant_algo") or (original and original.get("quant_method", "unnamed")) or ""
        )
        self.source = SIDECAR if beside.get("quant_algo") and not inside.get("quant_algo") else "config.json"
        self.known, self.notes = True, list[str]()
        try:
            self._schemes = [self._modelopt(modelopt)] if modelopt.get("quant_algo") else []
            self._schemes += [self._original(original)] if original else []
        except _UnknownError as error:
            self._schemes, self.known, self.method = [], False, str(error)
        tile = inside.get("weight_block_size")
        group = inside.get("group_size") if self.method.lower() in ("awq", "gptq") else None
        block = tile[-1] if isinstance(tile, list) and tile else group
        self.block = block if type(block) is int and block > 0 else 0
        self._blocks = blocks_of(keys.family, self._patterns)
        self.kv_dtype, self.kv_source = self._kv({SIDECAR: beside, "config.json": inside})

    def _modules(self, patterns: object) -> Modules:
        if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
            self._keys.refuse("a list of modules in its quantisation config is not a list of names")
        self._patterns += patterns
        try:
            return Modules(patterns)
        except re.error as error:
            self._keys.refuse(f"the pattern {error.pattern!r} in its quantisation config is not valid")

    def _left_out(self, config: Mapping[str, Any]) -> Modules:
        return self._modules(next((config[key] for key in _LEFT_OUT if config.get(key)), []))

    def _modelopt(self, config: Mapping[str, Any]) -> _Scheme:
        if str(config["quant_algo"]).upper() != "MIXED_PRECISION":
            return _Scheme([], self._left_out(config), _named(config["quant_algo"]))
        layers = self._keys.section("quantized_layers", config)
        if not layers:
            if config.get("config_groups"):
                return self._groups(config)
            raise _UnknownError("MIXED_PRECISION and no quantized_layers")
        by_format: dict[Format, list[str]] = {}
        for name in layers:
            by_format.setdefault(_named(self._keys.section(name, layers).get("quant_algo")), []).append(name)
        return _Scheme([(self._modules(names), form) for form, names in by_format.items()], Modules([]), None)

    def _groups(self, config: Mapping[str, Any]) -> _Scheme:
        """compressed-tensors. A group targets names, or every `Linear` module."""
        section, rules, rest = self._keys.section, [], None
        for name in (groups := section("config_groups", config)):
            group = section(name, groups)
            if not (weights := section("weights", group)):
                continue
            activation_bits = section("input_activations", group).get("num_bits")
            form = _described(
                weights.get("num_bits"),
                weights.get("type") == "float",
                weights.get("group_size"),
                activation_bits,
            )
            targets = group.get("targets") or ["Linear"]
            rules.append((self._modules(targets), form))
            rest = form if "Linear" in targets else rest
        return _Scheme(rules, self._left_out(config), rest)

    def _original(self, config: Mapping[str, Any]) -> _Scheme:
        keys, method = self._keys, str(config.get("quant_method", "unnamed")).lower().replace("_", "-")
        if "config_groups" in config or method == "compressed-tensors":
            return self._groups(config)
        left_out = self._left_out(config)
        if method == "mxfp4":
            return _Scheme([], left_out, None, _format("mxfp4"))
        if method == "w4afp8":
            return _Scheme([], left_out, _format("fp8"), Format("int4", 4.125, 8))
        if method in ("awq", "gptq", "auto-round"):
            return _Scheme(
                [], left_out, _described(config.get("bits"), False, config.get("group_size", 128), 16)
            )
        if method == "quark" and not config.get("layer_quant_config"):
            weight = keys.section("weight", keys.section("global_quant_config", config))
            return _Scheme([], left_out, _named(str(weight.get("dtype")).partition("_")[0]))
        experts = (
            config.get("moe_quant_algo")
            or config.get("expert_dtype")
            or config.get("store_dtype")
            or keys.values.get("expert_dtype")
        )
        if keys.family.startswith("deepseek_v4") and not experts:
            self.notes.append("The config has no expert_dtype, so the experts are taken to be FP8, not FP4.")
        return _Scheme([], left_out, _named(method.replace("-", "_")), _named(experts) if experts else None)

    def _kv(self, configs: Mapping[str, Mapping[str, Any]]) -> tuple[str, str]:
        for source, config in configs.items():
            scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
            if isinstance(scheme, Mapping):
                scheme = f"{'fp' if scheme.get('type') == 'float' else 'int'}{scheme.get('num_bits')}"
            if str(scheme).lower() == "fp8":
                return "fp8", source
            if str(scheme).lower() != "none":
                return "", f"{source} quantises the KV to {scheme}"
        # vLLM's sparse kernels for this family take no other type, and SGLang's default is the same.
        return (
            ("fp8", "the engines' default") if self._keys.family.startswith("deepseek_v4") else ("bf16", "")
        )

    def format_of(self, layer: int, matrix: str) -> Format:
        if not self._schemes or matrix == "self_attn.compressor":
            return PLAIN
        names = spellings(self._blocks, layer, matrix)
        for scheme in self._schemes:
            if not scheme.left_out.covers(names):
                rest = (matrix.startswith("experts.") and scheme.experts) or scheme.rest
                if form := next((form for modules, form in scheme.rules if modules.covers(names)), rest):
                    return form
        return PLAIN

    @property
    def head(self) -> Format:
        """Quantisers leave the output head alone unless they name it."""
        named = (
            rule
            for scheme in self._schemes
            for rule in scheme.rules
            if not scheme.left_out.covers(["lm_head"])
        )
        return next((form for modules, form in named if modules.covers(["lm_head", "model.lm_head"])), PLAIN)
