"""What a user can say about a log that the log does not say itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cachecliff.errors import InputError, unknown_name
from cachecliff.settings import build, check, count, refuse_unknown, setting, switch, word

NANOSECONDS = {"days": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
MAX_TOKENS = 50_000_000
SPLITS = ("model", "adapter", "salt")

# Each role that a column can play, and the names that it goes by, best first. `a.b` is a key of the object `a`.
COLUMN_NAMES = {
    "time": "timestamp t time ts timestamp_s timestamp_ms timestamp_us timestamp_ns time_s time_ms "
    "arrival_time arrived_at request_time start_time created_at created datetime date",
    "input": "input_length in isl seq_len input_tokens prompt_tokens context_tokens request_tokens "
    "prompt_length input_len prompt_len num_prefill_tokens tokens_in input_toks num_prompt_tokens "
    "prompt_token_count input_token_count prompt_eval_count",
    "cache_read": "cache_read_input_tokens prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens "
    "cached_tokens cached_input_tokens num_cached_tokens prompt_cache_hit_tokens cached_content_token_count "
    "input_token_details.cache_read input_cached_tokens cache_read_tokens cache_read cache.read",
    "cache_write": "cache_creation_input_tokens cache_write_input_tokens input_token_details.cache_creation "
    "cache_creation_tokens cache_write_tokens cache_write cache.write",
    "output": "output_length out osl output_tokens completion_tokens generated_tokens response_tokens "
    "output_len num_decode_tokens tokens_out output_toks candidates_token_count output_token_count "
    "eval_count",
    "total": "total_tokens total_token_count",
    "hashes": "hash_ids chunk_hashes block_hashes",
    "block_size": "block_size chunk_size",
    "tokens": "prompt_token_ids input_ids token_ids input_tok_ids",
    "output_ids": "output_token_ids output_ids completion_token_ids output_tok_ids",
    "messages": "messages conversation conversations contents",
    "prompt": "prompt text_input",
    "system": "system system_prompt system_message instructions system_instruction system_instructions "
    "preamble",
    "tools": "tools functions tool_config.tools",
    "model": "model model_name model_id",
    "salt": "cache_salt extra_key",
    "adapter": "lora_path lora_name lora_request.lora_name lora lora_adapter lora_id lora_int_id adapter "
    "adapter_name adapter_id adapter_path",
    "conversation": "conversation_id session_id conv_id thread_id chat_id session conversation",
    "agent": "agent_id subagent_id agent_name agent subagent parent_tool_use_id is_sidechain is_subagent",
    "parent": "parent_chat_id",
    "request": "request_id response_id message.id response.id req_id rid completion_id id",
    "think": "think_time think_s think_time_s think_time_ms delay delay_ms delay_s",
    "duration": "api_time duration_s",
    "status": "status_code http_status response.status_code http.response.status_code http.status_code "
    "http_status_code http_code http.status response_code response_status status response.status upstream_status",
    "attempt": "retry_count retry_attempt x_stainless_retry_count headers.x_stainless_retry_count is_retry attempt",
    "replies": "num_choices candidate_count num_return_sequences",
    "max_tokens": "max_completion_tokens max_tokens max_output_tokens max_new_tokens",
}
# The roles that show what is in a prompt.
CONTENT_ROLES = ("hashes", "tokens", "messages", "prompt")


def _columns(given: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        for column in (each for each in given if "=" not in each):
            raise InputError(f"--column takes ROLE=NAME, such as time=arrived, not {column!r}.")
        given = dict(column.split("=", 1) for column in given)
    return {role.strip().lower(): (name or "").strip() for role, name in given.items()}


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_trace` and `convert`, and the flags of every command that reads a log."""

    format: str | None = setting(
        None,
        word,
        "mooncake, bailian, weka, lmcache, tokens, openai, wildchat, sharegpt, prompts, lengths or turns. By "
        "default it is recognised from the fields.",
    )
    block_tokens: int | None = setting(
        None,
        count,
        "Tokens in a block. For block ids it is inferred, and checked if given. Otherwise it is 16.",
        metavar="B",
        within=(1, MAX_TOKENS),
    )
    tokenizer: str | None = setting(None, str, "For text: the model's hub name, or a local folder.")
    columns: Mapping[str, str] = setting(
        {},
        _columns,
        "Name a column, such as time=arrived or input=usage.prompt. ROLE= ignores one. Roles include time, "
        "input, output, hashes, tokens, messages, model and conversation. Repeat as needed.",
        flag="--column",
        metavar="ROLE=NAME",
        repeated=True,
    )
    time_unit: str | None = setting(None, word, "The unit of times that are numbers.", choices=NANOSECONDS)
    day_first: bool | None = setting(
        None, switch, "How to read a date like 01/02/2024.", flag="--day-first/--month-first"
    )
    cache_generated: bool = setting(False, switch, "Keep replies in the cache too, where the log shows them.")
    ids: str | None = setting(
        None,
        word,
        "Settles what a log leaves open. whole or turn: a row holds its whole prompt, or only the new turn. "
        "start: block ids cover only a prompt's start. shared or separate: whether an id means the same in every "
        "file.",
        metavar="MEANING",
        choices=("whole", "turn", "start", "shared", "separate"),
    )
    # For timing alone: read a log that cannot show reuse as one that has none.
    lengths_only: bool = False

    def __post_init__(self) -> None:
        check(self)
        for role in self.columns.keys() - COLUMN_NAMES.keys():
            raise unknown_name("column role", role, COLUMN_NAMES)

    @classmethod
    def of(cls, *, lengths_only: bool = False, **keys: Any) -> "ReadOptions":
        refuse_unknown(keys, cls)
        return build(cls, keys, lengths_only=lengths_only)
