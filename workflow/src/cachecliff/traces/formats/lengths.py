"""Logs of lengths or of single turns, where a prompt follows from the requests before it in its conversation."""

from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.traces.files.cells import is_blank
from cachecliff.traces.files.table import Table
from cachecliff.traces.formats.usage import keep_usage, stated_lengths
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.ragged import Ints, offsets_of
from cachecliff.traces.requests import LogFormat, Reading, Requests
from cachecliff.traces.times import Times, joined_cells

_SAMPLE = 10_000
_CHOICE = (
    "If each row holds only its new turn, as aiperf and Dynamo replay it, give --ids turn. If each holds its "
    "whole prompt, give --ids whole."
)


def time_by_delays(requests: Requests, times: list[Times], reading: Reading) -> tuple[list[Times], Ints]:
    """A row with no time takes that of its session's last timed row, and the nanoseconds to add to it."""
    cells = joined_cells(times)
    waits_ns = np.zeros(len(cells), np.int64)
    delays_ns = np.minimum(np.nan_to_num(requests.extra("think_s")), 1e7) * 1e9
    last: dict[int, int] = {}
    for row, session in enumerate(requests.conversations.tolist()):
        if is_blank(cells[row]) and session in last and not is_blank(cells[before := last[session]]):
            cells[row], waits_ns[row] = cells[before], waits_ns[before] + round(delays_ns[row])
            reading.note(
                "Turns with no time, which were put their delay after the turn before: {}. The time that the "
                "replies took is not known, and is left out."
            )
        if session:
            last[session] = row
    return [cells], waits_ns


def _turn_order(requests: Requests, reading: Reading, rows: int) -> Ints:
    times = () if reading.times_ns is None else (reading.times_ns[:rows],)
    return np.lexsort((*times, requests.conversations[:rows]))


def settle_turns(requests: Requests, reading: Reading) -> None:
    """A log of lengths comes here before it has ids, and any other once its block size is known."""
    if reading.options.ids == "turn":
        _add_history(requests, reading)
    elif reading.options.ids != "whole" and requests.conversations[:_SAMPLE].any():
        _question(requests, reading)


def _question(requests: Requests, reading: Reading) -> None:
    order = _turn_order(requests, reading, _SAMPLE)
    sessions, counts = requests.conversations[order], requests.counts[order]
    follows = (sessions[1:] == sessions[:-1]) & (sessions[1:] != 0)
    if has_ids := requests.counts.any():
        follows &= (counts[:-1] > 1) & (counts[1:] > 0)
    earlier, later = order[:-1][follows], order[1:][follows]
    if not len(later):
        return
    is_replayed = reading.has_delays or "aiperf" in reading.exports
    if has_ids:
        ids, kept = requests.logged_ids(reading, slice(_SAMPLE)), requests.extras["kept"][:_SAMPLE]
        starts, middles = offsets_of(kept), (requests.counts[earlier] - 1) // 2

        def any_shares(depths: Any) -> bool:
            inside = (depths < kept[earlier]) & (depths < kept[later])
            filled = (requests.extra("fill")[earlier] == requests.extra("fill")[later]) & (kept[later] == 0)
            same = ids[(starts[earlier] + depths)[inside]] == ids[(starts[later] + depths)[inside]]
            return bool(same.any() or filled.any())

        # A template or a system prompt starts every turn alike, so the middle of the turn before tells more.
        sign, is_clear = "no turn shares a block with the turn before it in its session", not any_shares(0)
        if not is_clear:
            if not is_replayed or any_shares(middles):
                return
            sign = "no turn repeats the turn before it in its session"
    else:
        growing = requests.prompt_tokens[later] > requests.prompt_tokens[earlier]
        if not is_replayed or growing.mean() > 0.9:
            return
        sign, is_clear = "the prompts of a session do not grow from turn to turn", True
    if is_replayed and (is_clear or reading.has_delays):
        raise InputError(
            f"{requests.place(later[0])}: {sign}, so the rows may be turns and not prompts. {_CHOICE}"
        )
    reading.warn(f"Each row is taken as a whole prompt, but {sign}. {_CHOICE}")


def _add_history(requests: Requests, reading: Reading) -> None:
    if not requests.conversations.any():
        raise InputError(
            f"{requests.place(0)}: --ids turn needs sessions. Name them with --column conversation=NAME."
        )
    order = _turn_order(requests, reading, len(requests.counts))
    new_tokens, replies = requests.prompt_tokens, np.maximum(requests.output_tokens, 0)
    sessions = np.where(requests.conversations == 0, requests.private_labels(), requests.conversations)
    firsts = np.diff(sessions[order], prepend=0) != 0
    before = offsets_of((new_tokens + replies)[order])[:-1]
    history = np.empty_like(before)
    history[order] = before - np.maximum.accumulate(np.where(firsts, before, 0))
    requests.prompt_tokens = history + new_tokens
    for row in np.flatnonzero(requests.prompt_tokens > MAX_TOKENS)[:1]:
        raise InputError(
            f"{requests.place(row)}: the session has grown past {MAX_TOKENS:,} tokens. Try --ids whole."
        )
    reading.reconstructed()
    reading.note(
        "Each row is one new turn. Its prompt is the session's earlier turns and replies, and then the turn."
    )
    if not requests.counts.any():
        return
    # After a reply or a partial block, the turns' ids no longer fall on blocks, and the session is on its own.
    size, starts = reading.block_tokens, np.flatnonzero(firsts)
    tips, own = requests.extras["tip"][order], np.minimum(new_tokens // size, requests.extras["kept"])[order]
    known = offsets_of(own)
    session = np.cumsum(firsts) - 1
    own[(known[:-1] - known[starts][session]) * size != history[order]] = 0
    known = offsets_of(own)
    session_tips = reading.logged.add(reading.logged.ids_of(tips, own), np.add.reduceat(own, starts))
    tips, kept = np.empty_like(tips), np.empty_like(own)
    tips[order], kept[order] = session_tips[session], known[1:] - known[starts][session]
    requests.extras |= {"tip": tips, "kept": kept, "fill": sessions}
    requests.counts, reading.partial_blocks = requests.prompt_tokens // size, False
    requests.generated_counts = np.zeros_like(kept)
    for name in ("tokens", "chat"):
        requests.extras.pop(name, None)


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
