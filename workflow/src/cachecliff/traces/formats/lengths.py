"""Logs of lengths, where reuse follows from which requests make up a conversation."""

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.files.table import Table
from cachecliff.traces.formats.turns import settle_turns
from cachecliff.traces.formats.usage import keep_usage, stated_lengths
from cachecliff.traces.ragged import offsets_of
from cachecliff.traces.requests import LogFormat, Reading, Requests


def lengths_alone(place: str, reading: Reading, *, has_outputs: bool) -> InputError:
    if reading.has_unread_text:
        return InputError(
            f"{place}: the log holds text, whose blocks depend on the model. Give --tokenizer with the model's hub "
            "name or a folder that has its tokenizer.json. If the text is redacted, name the conversations with "
            "--column conversation=NAME."
        )
    other = (
        "If each trace is one conversation, name its id, as in conversation=traceId. Or export the prompts too."
        if reading.exports
        else "If each file is one conversation, give --column conversation=file."
        + " If the rows are whole conversations, one after another, give --format turns." * has_outputs
    )
    return InputError(
        f"{place}: the log has lengths but no block ids, token ids, text or conversation ids, so reuse "
        f"cannot be known from it. If a column names the conversation, give --column conversation=NAME. {other}"
    )


def _read(table: Table, reading: Reading, *, needs_output: bool = False) -> Requests:
    requests = Requests.of_table(table, reading, table.token_counts("input"))
    keep_usage(table, requests, requests.prompt_tokens)
    if needs_output or reading.options.cache_generated:
        for row in np.flatnonzero((requests.output_tokens < 0) & (requests.extra("rejected") == 0))[
            :1
        ].tolist():
            raise table.refusal(row, "output", None, "a whole number of tokens")
    return requests


def _finish_lengths(requests: Requests, reading: Reading) -> None:
    requests.prompt_tokens = stated_lengths(requests, reading)
    names = requests.conversations
    if len(names) > 1 and names.all() and len(np.unique(names)) == len(names):
        if "LiteLLM" in reading.exports:
            names[:] = 0  # It makes up a session for each request that names none.
        else:
            reading.warn("No two requests have the same conversation id, so the lengths can show no reuse.")
    if reading.has_unread_text:
        reading.warn("The log has text, but only its lengths were used. With --tokenizer the count is exact.")
    settle_turns(requests, reading)
    _finish(requests, reading)


def _finish(requests: Requests, reading: Reading) -> None:
    unnamed = np.flatnonzero(requests.conversations == 0)
    if len(unnamed) == len(requests.counts):
        if not reading.options.lengths_only:
            raise lengths_alone(
                requests.place(0), reading, has_outputs=bool((requests.output_tokens >= 0).all())
            )
        reading.cut_blocks()
        reading.warn("The log has lengths alone, which cannot show reuse, so no request is taken to hit.")
        if (requests.extra("replies") > 1).any():
            # The replies to one prompt still share it.
            requests.counts = requests.prompt_tokens // reading.block_tokens
            requests.extras["fill"] = requests.private_labels()
        return
    reading.note("Requests that name no conversation, and each count as one of their own: {}.", len(unnamed))
    if len(unnamed):
        requests.conversations[unnamed] = requests.private_labels()[unnamed]
    requests.confine(requests.conversations)
    reading.reconstructed()
    reading.note(
        "The log has lengths only. Each prompt is taken to repeat its conversation so far, and "
        "conversations to share nothing, so a common system prompt is not seen."
    )

    size, prompt, output = reading.cut_blocks(), requests.prompt_tokens, requests.output_tokens
    cached = prompt + np.maximum(output - 1, 0) if reading.options.cache_generated else prompt
    requests.counts, requests.generated_counts = cached // size, cached // size - prompt // size
    # Within a conversation a block's depth is its whole identity, so every block has the fill 0.

    in_turn = np.lexsort(
        (requests.scopes,) if reading.times_ns is None else (reading.times_ns, requests.scopes)
    )
    continued = requests.scopes[in_turn[:-1]] == requests.scopes[in_turn[1:]]
    earlier, later = in_turn[:-1][continued], in_turn[1:][continued]
    reading.warn(
        "Prompts shorter than the one before in their conversation: {}. They are taken to share its start. "
        "If the log counts only each turn's new tokens, the answer is wrong: give --ids turn.",
        (prompt[later] < prompt[earlier]).sum(),
    )
    if reading.options.cache_generated:
        dropped = earlier[prompt[later] < prompt[earlier] + output[earlier]]
        reading.note("Replies too long to be in the next prompt, and so never reused: {}.", len(dropped))
        requests.extras["reply_fill"] = np.zeros_like(prompt)
        requests.extras["reply_fill"][dropped] = requests.private_labels()[dropped]


def _finish_turns(requests: Requests, reading: Reading) -> None:
    prompt = requests.prompt_tokens = stated_lengths(requests, reading)
    output = requests.output_tokens
    continues = prompt[1:] >= prompt[:-1] + output[:-1]
    if reading.times_ns is not None:
        continues &= np.diff(reading.times_ns) >= 0
    requests.conversations = requests.private_labels()[offsets_of((~continues).astype(np.int64))]
    reading.note(
        "A row continues the row before if its prompt can hold that prompt and reply and time does not go "
        "back. This merges a few that were separate. Conversations found: {}.",
        1 + (~continues).sum(),
    )
    _finish(requests, reading)


LENGTHS = LogFormat("lengths", lambda table: table.has("input", "conversation"), _read, _finish_lengths)
# Nothing in such a log shows that its rows are in this order, so only the user can say so.
TURNS = LogFormat(
    "turns",
    lambda table: False,
    lambda table, reading: _read(table, reading, needs_output=True),
    _finish_turns,
)
