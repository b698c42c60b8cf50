"""Hold the tokens that were counted in a log's text against the counts that its rows state."""

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.traces.formats.usage import stated_lengths
from cachecliff.traces.ragged import Ints, dense
from cachecliff.traces.requests import Reading, Requests

Mask = NDArray[np.bool_]
# Tokenizers differ by less than a factor of 2, and templates by less than this many tokens.
GROSS_FACTOR, SLACK_TOKENS = 2, 32
DOUBTFUL_SHARE = 0.15
# Up to this share of the tokens may be in rows that are taken to have no reuse.
_UNKNOWN_SHARE = 0.1
_CAUSES = "It may be redacted or cut short, or lack the tools, the system prompt, images or earlier turns."


def check_against_stated(requests: Requests, reading: Reading) -> None:
    counted, stated = requests.prompt_tokens, stated_lengths(requests, reading)
    states, lacking = stated > 0, requests.extra("lacks_text") != 0
    for row in np.flatnonzero(lacking & ~states)[:1]:
        raise InputError(
            f"{requests.place(row)}: the prompt is redacted, cut short or kept on the server "
            "(previous_response_id), and the row states no token count. Export whole prompts, or token counts "
            "with conversation ids."
        )
    if not states.any():
        return
    short = states & (lacking | (stated > GROSS_FACTOR * counted + SLACK_TOKENS))
    long = states & ~lacking & (counted > GROSS_FACTOR * stated + SLACK_TOKENS)
    if counted[long].sum() > _UNKNOWN_SHARE * counted.sum():
        row = int(long.argmax())
        raise InputError(
            f"{requests.place(row)}: has {counted[row]:,} tokens, but states {stated[row]:,}. Use the tokenizer "
            "of the model that served the log. If the stated count leaves out cached tokens, name them with "
            "--column cache_read=NAME. If it is not the prompt's length, ignore it with --column input="
        )
    compared = states & ~short
    ours, theirs = int(counted[compared].sum()), int(stated[compared].sum())
    if np.maximum(np.abs(counted - stated)[compared] - SLACK_TOKENS, 0).sum() > DOUBTFUL_SHARE * theirs:
        reading.reconstructed()
        reading.warn(
            f"The prompts come to {ours:,} tokens, but their rows state {theirs:,}. The tokenizer may not be the "
            "served model's, or the log may lack a part of each prompt."
        )
    elif theirs:
        reading.note(f"The prompts come to {ours:,} tokens, and their rows state {theirs:,}.")
    if short.any():
        _count_by_length(requests, reading, short, stated)


def _count_by_length(requests: Requests, reading: Reading, short: Mask, stated: Ints) -> None:
    """Blocks of text cannot be matched with blocks of lengths, so a conversation goes wholly one way."""
    counted, named = requests.prompt_tokens, requests.conversations != 0
    names = np.where(named, requests.conversations, requests.private_labels())
    if np.bincount(dense(names)).max() == 1:
        named[:] = False  # Gateways make up a session for each request that names none.
    by_length = np.isin(names, names[short]) & (stated > 0)
    lengths = np.where(by_length, stated, counted)
    if (
        lengths[by_length & ~named].sum() > _UNKNOWN_SHARE * lengths.sum()
        and not reading.options.lengths_only
    ):
        row = int((short & ~named).argmax())
        raise InputError(
            f"{requests.place(row)}: states {stated[row]:,} prompt tokens, but its text has {counted[row]:,}, so "
            f"the text is not the whole prompt. {_CAUSES} Export whole prompts, or name the conversations with "
            "--column conversation=NAME to count from the stated lengths."
        )
    reading.reconstructed()
    reading.warn(
        f"Requests whose text is not the whole prompt that the row states: {{}}. {_CAUSES} Their conversations "
        "were counted from the stated lengths, each prompt repeating the one before and sharing nothing else.",
        short.sum(),
    )
    counts = np.where(by_length, lengths // reading.block_tokens, requests.counts)
    requests.extras |= {"kept": np.where(by_length, 0, requests.extras["kept"]), "fill": names}
    requests.prompt_tokens, requests.counts = lengths, counts
    requests.generated_counts = np.where(by_length, 0, requests.generated_counts)
    if by_length.all():
        for name in ("tokens", "chat"):
            requests.extras.pop(name, None)
    elif "tokens" in requests.extras:
        # A token of the conversation's own, beyond any vocabulary, gives the same matches as its blocks.
        for row in np.flatnonzero(by_length).tolist():
            requests.extras["tokens"][row] = np.full(lengths[row], 2**31 + names[row] % 2**31, np.uint32)
