"""What a user can say about a log that the log does not say itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cachecliff.errors import InputError, unknown_name

NANOSECONDS = {"days": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
MAX_TOKENS = 50_000_000
SPLITS = ("model", "adapter", "salt")
ID_MEANINGS = ("whole", "turn", "start", "shared")

# Each role that a column can play, and the names that it goes by, best first.
COLUMN_NAMES = {
    "time": "timestamp t time ts timestamp_s timestamp_ms timestamp_us timestamp_ns time_s time_ms "
    "arrival_time arrived_at request_time start_time created_at created datetime date",
    "input": "input_length in isl seq_len input_tokens prompt_tokens context_tokens request_tokens "
    "prompt_length input_len prompt_len num_prefill_tokens tokens_in",
    "cache_read": "cache_read_input_tokens",
    "cache_write": "cache_creation_input_tokens cache_write_input_tokens",
    "output": "output_length out osl output_tokens completion_tokens generated_tokens response_tokens "
    "output_len num_decode_tokens tokens_out",
    "hashes": "hash_ids chunk_hashes block_hashes",
    "block_size": "block_size chunk_size",
    "tokens": "prompt_token_ids input_ids token_ids",
    "output_ids": "output_token_ids output_ids completion_token_ids",
    "messages": "messages conversation conversations",
    "prompt": "prompt text_input",
    "system": "system system_prompt system_message instructions",
    "tools": "tools",
    "model": "model model_name",
    "salt": "cache_salt",
    "adapter": "lora_path lora_name lora_id lora_int_id adapter adapter_name adapter_id",
    "think": "think_time delay",
    "duration": "api_time",
    "conversation": "conversation_id session_id conv_id thread_id chat_id session conversation",
    "parent": "parent_chat_id",
}


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of `read_trace` and `convert`. Each is the command-line flag of its name."""

    format: str | None = None
    block_tokens: int | None = None
    tokenizer: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    time_unit: str | None = None
    day_first: bool | None = None
    cache_generated: bool = False
    ids: str | None = None
    # For timing alone: read a log that cannot show reuse as one that has none.
    lengths_only: bool = False

    def __post_init__(self) -> None:
        if self.block_tokens is not None and not 1 <= self.block_tokens <= MAX_TOKENS:
            raise InputError(f"--block-tokens must be from 1 to {MAX_TOKENS:,}, not {self.block_tokens}.")
        if self.time_unit is not None and self.time_unit not in NANOSECONDS:
            raise unknown_name("time unit", self.time_unit, NANOSECONDS)
        if self.ids not in (None, *ID_MEANINGS):
            raise unknown_name("meaning of ids", self.ids or "", ID_MEANINGS)
        for role in self.columns.keys() - COLUMN_NAMES.keys():
            raise unknown_name("column role", role, COLUMN_NAMES)
