"""Find a model: a preset, or a checkpoint on disk."""

import re
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.files import read_json
from cachecliff.models.architecture import Architecture
from cachecliff.models.hf_config import architecture_from
from cachecliff.presets import find_preset

MAX_CONFIG_BYTES = 20_000_000


def find_model(name: str, folder: Path = Path()) -> Architecture:
    """A preset, a `config.json`, or the folder that holds one. A path is relative to `folder`."""
    path = folder / name
    path = path / "config.json" if path.is_dir() else path
    if path.is_file():
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(
                f"{path}: too large for a config.json. Give the model's config, not its weights."
            )
        label = path.absolute().parent.name if path.name == "config.json" else path.stem
        return architecture_from(read_json(path), label, str(path))
    if name.lower().endswith(".json"):
        raise InputError(f"{path}: no such file. Give a model's config.json or the name of a preset.")
    quantised = re.fullmatch("(.+)[-_ ]fp8", name.strip(), re.IGNORECASE)
    try:
        key, alias, config = find_preset("model", quantised[1] if quantised else name)
    except InputError as error:
        raise InputError(f"{error} For any other model, give the path of its config.json.") from None
    if quantised:
        config |= {"quantization_config": {"quant_method": "fp8"}}
    return architecture_from(config, alias, key)
