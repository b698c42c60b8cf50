"""Count each request's hits, in the log as it is and with some of its edits undone."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from cachecliff.reuse.diagnosis.edits import Edit
from cachecliff.reuse.diagnosis.prompts import Prompts
from cachecliff.reuse.diagnosis.tree import PromptTree
from cachecliff.reuse.distances import Stretches, engine_stretches
from cachecliff.traces.chain import IdTree, chain
from cachecliff.traces.formats.tokens import hash_blocks
from cachecliff.traces.ragged import Ints, batches
from cachecliff.traces.trace import Trace


@dataclass(frozen=True, eq=False)
class Misses:
    """The tokens that each request computes, in the GPU cache and in a cache with no size limit."""

    gpu: Ints
    unlimited: Ints
    prompt_tokens: Ints

    @property
    def hits(self) -> Ints:
        return self.prompt_tokens - self.gpu

    def with_replies(self, edits: Iterable[Edit], block_tokens: int) -> "Misses":
        """A reply that is sent back as it was is found wherever the prompt before it is."""
        gpu, unlimited = self.gpu.copy(), self.unlimited.copy()
        for edit in edits:
            for missed in (gpu, unlimited):
                if missed[edit.request] < edit.old_end + 2 * block_tokens:
                    missed[edit.request] -= min(edit.repeat_tokens, missed[edit.request] - 1)
        return Misses(gpu, unlimited, self.prompt_tokens)

    @classmethod
    def of(cls, trace: Trace, gpu_blocks: int, stretches: Stretches | None = None) -> "Misses":
        found = stretches or engine_stretches(trace)
        gpu, unlimited = (
            trace.prompt_tokens
            - found.by_request(found.found_blocks(size), trace.requests) * trace.block_tokens
            for size in (gpu_blocks, None)
        )
        return cls(gpu, unlimited, trace.prompt_tokens)


def mended_trace(
    trace: Trace, prompts: Prompts, tree: PromptTree, undone: Iterable[Edit], moved: Iterable[Edit]
) -> Trace:
    """The trace with these edits undone. The new text of a `moved` edit is still needed, so it goes to the end."""
    edits, needed = defaultdict(list), {edit for edit in moved if edit.fresh}
    for edit in sorted(undone, key=attrgetter("start", "end")):
        edits[edit.request].append(edit)
    logged, size = IdTree(), trace.block_tokens
    tips, lengths = np.empty(trace.requests, np.int32), trace.prompt_tokens.copy()
    for rows in batches(trace.prompt_tokens):
        blocks = []
        for request in range(rows.start, rows.stop):
            own, at = prompts.tokens[request], 0
            pieces, tail = [], []
            for edit in edits.get(request, ()):
                pieces += [own[at : edit.start], *edit.old_pieces(tree)]
                if edit in needed:
                    tail.append(own[edit.start : edit.end])
                at = edit.end
            mended = np.concatenate([*pieces, own[at:], *tail]) if pieces else own
            blocks.append(np.empty(len(mended) // size, np.uint64))
            hash_blocks(mended, size, blocks[-1])
            lengths[request] = len(mended)
        tips[rows] = logged.add(np.concatenate(blocks), lengths[rows] // size)
    return replace(trace, tree=chain(logged, tips, lengths // size, prompts.scopes), prompt_tokens=lengths)
