"""Logs of lengths, where reuse follows from which requests make up a conversation."""

import numpy as np

from cachecliff.errors import InputError
from cachecliff.evidence import Evidence, weakest
from cachecliff.traces.cells import label
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.requests import Format, Reading, Requests, refuse_too_many
from cachecliff.traces.table import Table, plain


def lengths_alone(place: str) -> InputError:
    return InputError(
        f"{place}: the log has lengths but no block ids, token ids, text or conversation ids, so reuse "
        "cannot be known from it. If a column names the conversation, give --column conversation=NAME. If "
        "the rows are whole conversations, one after another, give --format turns."
    )


def _prompt_tokens(table: Table, reading: Reading) -> Ints:
    """Anthropic's and Bedrock's `input_tokens` leaves out the tokens of their own cache."""
    tokens = table.token_counts("input")
    if plain(table.name_of("input") or "").endswith("inputtokens"):
        for role in filter(table.has, ("cache_read", "cache_write")):
            tokens = tokens + np.maximum(table.token_counts(role, required=False), 0)
            reading.note(
                f"{table.name_of(role)} was added to each prompt's length. If the input length already "
                f"holds it, give --column {role}="
            )
    return tokens


def _read(table: Table, reading: Reading, *, needs_output: bool = False) -> Requests:
    requests = Requests.of_table(table, reading, _prompt_tokens(table, reading))
    if needs_output or reading.options.cache_generated:
        requests.output_tokens = table.token_counts("output")
    return requests


def _finish(requests: Requests, reading: Reading) -> None:
    unnamed = np.flatnonzero(requests.conversations == 0)
    if len(unnamed) == len(requests.counts):
        if not reading.options.lengths_only:
            raise lengths_alone(requests.place(0))
        reading.cut_blocks()
        reading.note("The log has lengths alone, which cannot show reuse, so no request is taken to hit.")
        return
    reading.note("Requests that name no conversation, and each count as one of their own: {}.", len(unnamed))
    requests.conversations[unnamed] = _label_of_log(requests) ^ unnamed
    requests.confine(requests.conversations)
    reading.evidence = weakest([reading.evidence, Evidence.RECONSTRUCTED])
    reading.note(
        "The log has lengths only. Each prompt is taken to repeat its conversation so far, and "
        "conversations to share nothing, so a common system prompt is not seen."
    )

    size, prompt, output = reading.cut_blocks(), requests.prompt_tokens, requests.output_tokens
    cached = prompt + np.maximum(output - 1, 0) if reading.options.cache_generated else prompt
    requests.counts, requests.generated_counts = cached // size, cached // size - prompt // size
    refuse_too_many(int(requests.counts.sum()), requests.place(len(prompt) - 1))
    # Within a conversation, a block's depth is its whole identity, and chaining supplies that.
    requests.ids = np.zeros(requests.counts.sum(), np.uint64)

    in_turn = np.lexsort(
        (requests.scopes,) if reading.times_ns is None else (reading.times_ns, requests.scopes)
    )
    continued = requests.scopes[in_turn[:-1]] == requests.scopes[in_turn[1:]]
    earlier, later = in_turn[:-1][continued], in_turn[1:][continued]
    reading.note(
        "Prompts shorter than the one before in their conversation: {}. They are taken to share its start. "
        "If the log counts only each turn's new tokens, the answer is wrong: give whole prompt lengths.",
        (prompt[later] < prompt[earlier]).sum(),
    )
    if reading.options.cache_generated:
        dropped = earlier[prompt[later] < prompt[earlier] + output[earlier]]
        reading.note("Replies too long to be in the next prompt, and so never reused: {}.", len(dropped))
        dropped = dropped[requests.generated_counts[dropped] > 0]
        requests.ids[offsets_of(requests.counts)[dropped] + prompt[dropped] // size] = dropped + 1


def _finish_turns(requests: Requests, reading: Reading) -> None:
    prompt, output = requests.prompt_tokens, requests.output_tokens
    continues = prompt[1:] >= prompt[:-1] + output[:-1]
    if reading.times_ns is not None:
        continues &= np.diff(reading.times_ns) >= 0
    requests.conversations = _label_of_log(requests) ^ offsets_of((~continues).astype(np.int64))
    reading.note(
        "A row continues the row before if its prompt can hold that prompt and reply and time does not go "
        "back. This merges a few that were separate. Conversations found: {}.",
        1 + (~continues).sum(),
    )
    _finish(requests, reading)


def _label_of_log(requests: Requests) -> int:
    """Keeps made-up conversation names apart from those of a log that is converted separately."""
    return label(requests.prompt_tokens.tobytes(), requests.output_tokens.tobytes())


LENGTHS = Format("lengths", lambda table: table.has("input", "conversation"), _read, _finish)
# Nothing in such a log shows that its rows are in this order, so only the user can say so.
TURNS = Format(
    "turns",
    lambda table: False,
    lambda table, reading: _read(table, reading, needs_output=True),
    _finish_turns,
)
