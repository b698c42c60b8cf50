"""Find a model: a preset, or a checkpoint on disk."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from cachecliff.errors import InputError
from cachecliff.files import read_json
from cachecliff.models.architecture import Architecture
from cachecliff.models.dtypes import resolved_dtype, weights_at
from cachecliff.models.hf_config import architecture_from
from cachecliff.models.precision import SIDECAR
from cachecliff.presets import find_preset, presets

MAX_CONFIG_BYTES = 20_000_000
_TYPED_NAME = re.compile("(.+)[-_ ](bf16|fp8|nvfp4|mxfp4|fp4|int4|awq)", re.IGNORECASE)


def _read(path: Path) -> Any:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path}: too large for a {path.name}. Give the model's config, not its weights.")
    return read_json(path)


def _checkpoint(path: Path) -> Architecture:
    """A config saved as NAME_config.json has its sidecar in NAME_hf_quant_config.json."""
    if path.name.endswith(SIDECAR):
        raise InputError(f"{path} has only the types. Give the config.json beside it, and both are read.")
    beside = path.with_name(path.name.removesuffix("config.json") + SIDECAR)
    sidecar = _read(beside) if beside.is_file() else {}
    if not isinstance(sidecar, dict):
        raise InputError(f"{beside}: it holds no JSON object. Fetch it again from the checkpoint.")
    label = path.absolute().parent.name if path.name == "config.json" else path.stem
    return architecture_from(_read(path), label, str(path), sidecar)


@cache
def _preset(name: str) -> Architecture:
    """A type at the end of the name, as in Qwen3-32B-FP8, converts the preset's weights."""
    typed = _TYPED_NAME.fullmatch(name.strip())
    try:
        key, alias, config = find_preset("model", typed[1] if typed else name)
    except InputError as error:
        raise InputError(f"{error} For any other model, give the path of its config.json.") from None
    model = architecture_from(config, alias, key)
    precision = replace(model.precision, source="the preset")
    if typed:
        precision = replace(precision, dtype=resolved_dtype(model, typed[2]), source="the model's name")
    hub = re.match(r"huggingface\.co/([\w./-]+) \(", presets("model")[key]["source"])
    repository = name.strip() if "/" in name else hub[1] if hub and alias == key and not typed else ""
    return replace(
        model, weights=weights_at(model, precision.dtype), precision=precision, repository=repository
    )


def find_model(name: str, folder: Path = Path()) -> Architecture:
    """A preset, a `config.json`, or the folder that holds one. A path is relative to `folder`."""
    path = folder / name
    path = path / "config.json" if path.is_dir() else path
    if path.is_file():
        return _checkpoint(path)
    if name.lower().endswith(".json"):
        raise InputError(f"{path}: no such file. Give a model's config.json or the name of a preset.")
    return _preset(name)
