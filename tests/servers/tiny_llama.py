"""A one-layer Llama with random weights for llama.cpp, and a tokenizer for clients. Both make a token of a byte."""

import json
import struct
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, CONTEXT = 32, 4096
# llama.cpp spells a space as this mark before it looks for tokens.
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
_ALIGNMENT = 32
_CODES = {int: (5, "<i"), float: (6, "<f"), bool: (7, "<?"), np.uint32: (4, "<I"), str: (8, "")}


def _packed(value):
    if isinstance(value, list):
        return struct.pack("<IQ", _CODES[type(value[0])][0], len(value)) + b"".join(map(_packed, value))
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack(_CODES[type(value)][1], value)


def _weights():
    random = np.random.default_rng(0)
    square = [f"blk.0.{part}" for part in ("attn_q", "attn_k", "attn_v", "attn_output")]
    square += [f"blk.0.ffn_{part}" for part in ("gate", "up", "down")]
    weights = {name: random.normal(0, 0.05, (WIDTH, WIDTH)) for name in square}
    weights |= {name: np.ones(WIDTH) for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm")}
    weights["token_embd"] = random.normal(0, 0.05, (len(PIECES), WIDTH))
    # Only letters can win, so that every reply is valid text.
    weights["output"] = np.zeros((len(PIECES), WIDTH))
    weights["output"][3 + ord("a") :][:26] = random.normal(0, 3, (26, WIDTH))
    return weights


def write_model(path: Path) -> Path:
    """GGUF, version 3."""
    sizes = {"context_length": CONTEXT, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    sizes |= {"block_count": 1, "attention.head_count": 1}
    keys = {"general.architecture": "llama"} | {f"llama.{key}": np.uint32(n) for key, n in sizes.items()}
    keys |= {
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": PIECES,
        "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, 1],
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.add_bos_token": False,
    }
    weights = _weights()
    head, data = b"GGUF" + struct.pack("<IQQ", 3, len(weights), len(keys)), b""
    for key, value in keys.items():
        code = 9 if isinstance(value, list) else _CODES[type(value)][0]
        head += _packed(key) + struct.pack("<I", code) + _packed(value)
    for name, array in weights.items():
        shape = struct.pack(f"<I{array.ndim}Q", array.ndim, *array.shape[::-1])
        head += _packed(f"{name}.weight") + shape + struct.pack("<IQ", 0, len(data))
        data += array.astype("<f4").tobytes()
    path.write_bytes(head + bytes(-len(head) % _ALIGNMENT) + data)
    return path


def write_tokenizer(folder: Path) -> Path:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder
