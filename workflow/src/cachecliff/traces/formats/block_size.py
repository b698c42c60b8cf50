"""Work out a log's block size from its lengths and id counts, or check a stated one against them."""

import numpy as np

from cachecliff.errors import InputError
from cachecliff.jit import compiled
from cachecliff.traces.options import MAX_TOKENS
from cachecliff.traces.ragged import Ints
from cachecliff.traces.requests import Reading, Requests


def settle_block_size(requests: Requests, reading: Reading, *, usually_partial: bool) -> None:
    """A log gives an id either to every block or to full blocks only. The format's habit decides a tie."""
    tokens, counts = requests.prompt_tokens, requests.counts - requests.generated_counts
    fits = {partial: _fit(tokens, counts, partial) for partial in (usually_partial, not usually_partial)}
    inferred = _infer(fits)
    size = stated_block_size(requests, reading.options.block_tokens)
    if size and not any(size in sizes for sizes in fits.values()):
        row = max(_narrow(tokens, counts, partial, size, size)[2] for partial in fits)
        way_out = (
            f"The lengths show blocks of {inferred} tokens: use that. To count larger blocks, use --regroup."
            if inferred
            else "Check the row and the block size."
        )
        if not inferred and (counts * size < tokens - size).any():
            way_out += " If the ids cover only the start of each prompt, give --ids start."
        raise InputError(
            f"{requests.place(row)}: {tokens[row]:,} tokens with {counts[row]:,} ids contradict a block "
            f"size of {size}. {way_out}"
        )
    if not size and not inferred:
        raise _undecided(requests, counts, fits)
    reading.block_tokens = size or inferred
    reading.partial_blocks = next(partial for partial, sizes in fits.items() if reading.block_tokens in sizes)
    sizes = fits[reading.partial_blocks]
    if size:
        why = "as stated, and every row's length agrees"
    elif len(sizes) == 1:
        why = "the only size that fits every row's length and id count"
    else:
        why = (
            f"the only power of two among the {sizes[0]} to {sizes[-1]} that fit (--block-tokens changes it)"
        )
    last = "A partial last block has an id." if reading.partial_blocks else "Only full blocks have an id."
    reading.note(f"Blocks hold {reading.block_tokens} tokens, {why}. {last}")


def _fit(tokens: Ints, counts: Ints, partial: bool) -> range:
    low, high, agreeing = _narrow(tokens, counts, partial, 1, MAX_TOKENS)
    return range(low, high + 1) if agreeing == len(tokens) else range(0)


@compiled
def _narrow(tokens: Ints, counts: Ints, partial: bool, low: int, high: int) -> tuple[int, int, int]:
    """The block sizes from `low` to `high` that the first rows allow, and how many rows allow any."""
    for row in range(len(tokens)):
        # ceil(L / B) = n is floor((L − 1) / B) = n − 1. An empty prompt has no id either way.
        shift = 1 if partial and tokens[row] else 0
        length, full = tokens[row] - shift, counts[row] - shift
        if length < full * low or length >= (full + 1) * high:
            return low, high, row
        least = low if length < (full + 1) * low else length // (full + 1) + 1
        most = high if length >= full * high else length // full
        if least > most:
            return low, high, row
        low, high = least, most
    return low, high, len(tokens)


def _infer(fits: dict[bool, range]) -> int:
    for sizes in fits.values():
        powers = [1 << bits for bits in range(MAX_TOKENS.bit_length()) if 1 << bits in sizes]
        if len(powers) == 1:
            return powers[0]
        if len(sizes) == 1:
            return sizes[0]
        if sizes:
            break
    return 0


def stated_block_size(requests: Requests, asked: int | None) -> int:
    stating = np.flatnonzero(requests.block_sizes > 0)
    if not len(stating):
        return asked or 0
    size = int(requests.block_sizes[stating[0]])
    for row in stating[requests.block_sizes[stating] != size][:1]:
        raise InputError(
            f"{requests.place(row)}: has blocks of {requests.block_sizes[row]} tokens, but "
            f"{requests.place(stating[0])} has blocks of {size}. One cache has one size: read them apart."
        )
    if asked not in (None, size):
        raise InputError(
            f"{requests.place(stating[0])}: the log states blocks of {size} tokens, not {asked}. Leave out "
            "--block-tokens. To count larger blocks, use --regroup."
        )
    return size


def _undecided(requests: Requests, counts: Ints, fits: dict[bool, range]) -> InputError:
    for sizes in filter(None, fits.values()):
        upper = "more" if sizes[-1] == MAX_TOKENS else f"up to {sizes[-1]}"
        return InputError(
            f"{requests.place(0)} onwards: the lengths fit any block size of {sizes[0]} tokens or {upper}. "
            "Give it with --block-tokens."
        )
    # Blame the first row that leaves no size, under the reading that holds out longest.
    failures = (_narrow(requests.prompt_tokens, counts, partial, 1, MAX_TOKENS) for partial in fits)
    low, high, row = max(failures, key=lambda failure: failure[2])
    before = _infer({True: range(low, high + 1)})
    others = (
        f"the blocks of {before} tokens in the rows before" if before else "any block size that fits the log"
    )
    return InputError(
        f"{requests.place(row)}: {requests.prompt_tokens[row]:,} tokens with {counts[row]:,} ids contradict "
        f"{others}. Fix the row, or read logs with different block sizes apart. If the ids cover only "
        "the start of each prompt, give --ids start and --block-tokens."
    )
