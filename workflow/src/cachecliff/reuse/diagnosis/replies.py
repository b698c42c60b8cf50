"""Find replies that come back in the next prompt as other tokens than the model generated.

An engine keeps the blocks that it generates. A client that sends the reply back as text has it tokenised afresh,
and from the first token that differs, the kept reply is of no use.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from cachecliff.reuse.diagnosis.alignment import Tokens, common_length, recurring
from cachecliff.reuse.diagnosis.edits import LEAST_REPEAT, Edit, Shape
from cachecliff.reuse.diagnosis.prompts import Prompts
from cachecliff.reuse.diagnosis.tree import PromptTree

# Other text of one language shares far fewer of its stretches of this many tokens.
_GRAM, _LEAST_ALIKE = 5, 0.5
_MOST_SAMPLES = 16


def reply_edits(prompts: Prompts, tree: PromptTree, block_tokens: int) -> Iterator[Edit]:
    """`old_end` is how many tokens the turn adds, and `repeat_tokens` how many of them the kept reply would save."""
    if prompts.replies is None:
        return
    # The requests that had each prompt. One that adds nothing to the tree is a repeat of its parent's.
    samples: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_MOST_SAMPLES))
    for request, (parent, start) in enumerate(zip(tree.parents, tree.starts, strict=True)):
        extends = parent >= 0 and start == tree.starts[parent] + tree.sizes[parent]
        samples[parent if extends and not tree.sizes[request] else request].append(request)
        if not (extends and tree.sizes[request] >= LEAST_REPEAT):
            continue
        added, replies = tree.added(request), map(prompts.replies.__getitem__, samples[parent])
        # The last token of a reply is never fed back, so it has no KV.
        alike = [(common_length(added, each[:-1]), each[:-1]) for each in replies if each is not None]
        if not alike or any(shared == len(reply) >= LEAST_REPEAT for shared, reply in alike):
            continue
        repeated, shared, reply = max(
            ((_repeated(added[shared:], reply[shared:]), shared, reply) for shared, reply in alike),
            key=lambda found: found[0],
        )
        at = len(prompts.tokens[request]) - len(added) + shared
        if repeated and (lost := ((at + repeated) // block_tokens - at // block_tokens) * block_tokens) > 0:
            where, old = (at, at + 1, -1, 0, len(added)), tree.spool.put_tokens(reply[shared:][:2])
            yield Edit(request, *where, Shape.REPLY, "", True, False, True, lost, old)


def _repeated(new: Tokens, old: Tokens) -> int:
    """How much of `old` follows in nearly the same tokens. A reply whose start was left out is another matter."""
    if min(len(new), len(old)) < LEAST_REPEAT:
        return 0
    found = recurring(old, new[: len(old) * 5 // 4 + LEAST_REPEAT], _GRAM)
    if found.mean() < _LEAST_ALIKE or not found[:LEAST_REPEAT].any():
        return 0
    return min(int(np.flatnonzero(found)[-1]) + _GRAM, len(new) - 1)
