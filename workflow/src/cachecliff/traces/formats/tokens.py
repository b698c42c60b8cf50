"""Logs of token ids, and the cutting of tokens into blocks, which text logs share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.errors import InputError
from cachecliff.jit import compiled
from cachecliff.traces.chain import GOLDEN_RATIO, RawIds, scramble
from cachecliff.traces.files.cells import is_blank
from cachecliff.traces.files.table import Table
from cachecliff.traces.formats.lengths import settle_turns
from cachecliff.traces.formats.usage import check_against_stated, keep_usage
from cachecliff.traces.requests import LogFormat, Reading, Requests


def cut_into_blocks(
    table: Table, turns: Iterable[tuple[RawIds, RawIds | None]], reading: Reading
) -> Requests:
    """One request for each row of the table, from its prompt's tokens and, if known, its reply's."""
    size = reading.cut_blocks()
    requests = Requests.of_table(table, reading, np.zeros(table.rows, np.int64))
    if table.has("input"):
        keep_usage(table, requests, table.token_counts("input", required=False, lenient=True))
    blocks, replies = [requests.ids], requests.extra("replies")
    if reading.detail:
        requests.extras["tokens"] = np.empty(table.rows, object)
        if table.has("output_ids"):
            requests.extras["reply"] = np.empty(table.rows, object)
    for row, (prompt, reply) in enumerate(turns):
        if reading.detail:
            requests.extras["tokens"][row] = prompt.astype(np.uint32)
        cached = prompt
        if reply is not None:
            if "reply" in requests.extras:
                requests.extras["reply"][row] = reply.astype(np.uint32)
            requests.output_tokens[row] = len(reply) * replies[row]
        if reading.options.cache_generated and (table.rejected is None or not table.rejected[row]):
            if reply is None:
                raise InputError(
                    f"{table.place(row)}: the reply is not in the log. Leave out --cache-generated, or add "
                    "the replies (output_token_ids, or whole conversations)."
                )
            # The last token of a reply is never fed back, so it has no KV.
            cached = np.concatenate((prompt, reply[:-1]))
        blocks.append(np.empty(len(cached) // size, np.uint64))
        hash_blocks(cached, size, blocks[-1])
        requests.prompt_tokens[row], requests.counts[row] = len(prompt), len(blocks[-1])
    requests.ids = np.concatenate(blocks)
    requests.generated_counts = requests.counts - requests.prompt_tokens // size
    return requests


def finish_tokens(requests: Requests, reading: Reading) -> None:
    check_against_stated(requests, reading)
    # Prompts that differ from turn to turn are a finding in a real log, and a doubt only in a benchmark's.
    if reading.options.ids or reading.has_delays or "aiperf" in reading.exports:
        settle_turns(requests, reading)


@compiled
def hash_blocks(tokens: NDArray[np.unsignedinteger[Any]], size: int, blocks: RawIds) -> None:
    # Converted traces are joined by these values, so they must never change.
    for block in range(len(blocks)):
        own, digest = tokens[block * size :], np.uint64(0)
        for at in range(size):
            digest += scramble(own[at] + np.uint64(at + 1) * np.uint64(GOLDEN_RATIO))
        blocks[block] = digest


def _prompt_is_ids(table: Table) -> bool:
    """The completions API takes token ids in place of text."""
    first = table.cells("prompt")[0]
    return isinstance(first, list) and set(map(type, first)) == {int}


def _read(table: Table, reading: Reading) -> Requests:
    prompts = table.id_lists("prompt" if table.has("prompt") and not table.has("tokens") else "tokens").rows()
    masks = table.id_lists("attention_mask").rows() if table.has("attention_mask") else []
    for row, mask in enumerate(masks):
        if len(mask) != len(prompts[row]):
            raise table.refusal(row, "attention_mask", [], "as long as the token ids")
        reading.note("Padding tokens that the attention mask leaves out: {}.", (mask == 0).sum())
        prompts[row] = prompts[row][mask != 0]
    if reading.recipe:
        _fill_in_from_text(table, prompts, reading)
    replies: list[RawIds | None] = [None] * table.rows
    if table.has("output_ids"):
        column = table.column("output_ids")
        logged = [
            row for row in range(table.rows) if not (isinstance(column, list) and is_blank(column[row]))
        ]
        own = table if len(logged) == table.rows else table.take(logged)
        for row, reply in zip(logged, own.id_lists("output_ids").rows(), strict=False):
            replies[row] = reply
    requests = cut_into_blocks(table, zip(prompts, replies, strict=True), reading)
    if reading.recipe:
        requests.extras["lacks_text"] = (requests.prompt_tokens == 0).astype(np.int64)
    return requests


def _fill_in_from_text(table: Table, prompts: list[RawIds], reading: Reading) -> None:
    """An engine logs some prompts as text alone, after its chat template if it applied one."""
    for row, text in enumerate(table.cells("prompt")):
        if text and not len(prompts[row]):
            reading.has_unread_text |= not reading.options.tokenizer
            if reading.options.tokenizer:
                encode = (
                    reading.tokenizer.encode
                    if text.startswith(("<", "["))
                    else reading.tokenizer.encode_plain
                )
                prompts[row] = next(encode([text]))


TOKENS = LogFormat("tokens", lambda table: table.has("tokens") or _prompt_is_ids(table), _read, finish_tokens)
