"""Count each request's hits, in the log as it is and with some of its edits undone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

import numpy as np

from cachecliff.reuse.diagnosis.alignment import Tokens
from cachecliff.reuse.diagnosis.edits import Edit
from cachecliff.reuse.diagnosis.prompts import Prompts
from cachecliff.reuse.diagnosis.tree import PromptTree
from cachecliff.reuse.distances import Stretches, engine_stretches
from cachecliff.traces.chain import IdTree, RawIds, chain
from cachecliff.traces.formats.tokens import hash_blocks
from cachecliff.traces.ragged import Ints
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

    @classmethod
    def of(cls, trace: Trace, gpu_blocks: int, stretches: Stretches | None = None) -> "Misses":
        found = stretches or engine_stretches(trace)
        gpu, unlimited = (
            trace.prompt_tokens
            - found.by_request(found.found_blocks(size), trace.requests) * trace.block_tokens
            for size in (gpu_blocks, None)
        )
        return cls(gpu, unlimited, trace.prompt_tokens)


class Mender:
    def __init__(self, trace: Trace, prompts: Prompts, tree: PromptTree, gpu_blocks: int) -> None:
        self._trace, self._prompts, self._tree, self._gpu_blocks = trace, prompts, tree, gpu_blocks
        self._blocks = list(map(self._cut, prompts.tokens))

    def _cut(self, tokens: Tokens) -> RawIds:
        blocks = np.empty(len(tokens) // self._trace.block_tokens, np.uint64)
        hash_blocks(tokens, self._trace.block_tokens, blocks)
        return blocks

    def replay(self, undone: Iterable[Edit], moved: Iterable[Edit]) -> Misses:
        """The new text of a `moved` edit is still needed, so it goes to the end of its prompt."""
        blocks, lengths = list(self._blocks), self._trace.prompt_tokens.copy()
        kept = {(edit.request, edit.start) for edit in moved if edit.fresh}
        for request, edits in groupby(
            sorted(undone, key=attrgetter("request", "start")), attrgetter("request")
        ):
            own, at = self._prompts.tokens[request], 0
            pieces, tail = [], []
            for edit in edits:
                pieces += [own[at : edit.start], *edit.old_pieces(self._tree)]
                if (request, edit.start) in kept:
                    tail.append(own[edit.start : edit.end])
                at = edit.end
            mended = np.concatenate([*pieces, own[at:], *tail])
            blocks[request], lengths[request] = self._cut(mended), len(mended)
        counts = lengths // self._trace.block_tokens
        logged = IdTree()
        tree = chain(logged, logged.add(np.concatenate(blocks), counts), counts, self._prompts.scopes)
        return Misses.of(replace(self._trace, tree=tree, prompt_tokens=lengths), self._gpu_blocks)
