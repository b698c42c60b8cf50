"""Moving a few keys changes too many of their tokens to show as a reordering, but where it happens shows it."""

from dataclasses import dataclass, field

from cachecliff.reuse.diagnosis.alignment import Gap
from cachecliff.reuse.diagnosis.tree import SLACK, Branch

_NEAR_TOKENS, _LEAST_REQUESTS = 128, 2


@dataclass(eq=False, repr=False)
class _Stretch:
    start: int
    end: int
    # The requests that differ here, and those of them that plainly hold the same text in another order.
    differing: set[int] = field(default_factory=set)
    reordered: set[int] = field(default_factory=set)

    @property
    def is_shuffled(self) -> bool:
        """Documents from a small pool also meet in another order, but only now and then."""
        return len(self.reordered) >= max(_LEAST_REQUESTS, len(self.differing) / 2)


class Shuffles:
    """For each request that owns some text, the stretch of it that later prompts hold in another order."""

    def __init__(self) -> None:
        self._stretches: dict[int, _Stretch] = {}

    def marked(self, request: int, gap: Gap, branch: Branch) -> Gap:
        owner = branch.owner(gap.old_end)
        if gap.reordered:
            stretch = self._stretches.setdefault(owner, _Stretch(gap.old_start, gap.old_end))
            if stretch.start - _NEAR_TOKENS <= gap.old_end and gap.old_start <= stretch.end + _NEAR_TOKENS:
                stretch.start, stretch.end = min(stretch.start, gap.old_start), max(stretch.end, gap.old_end)
                stretch.differing.add(request)
                stretch.reordered.add(request)
        elif (known := self._stretches.get(owner)) and known.start - SLACK <= gap.old_start < known.end:
            known.differing.add(request)
            return gap._replace(reordered=known.is_shuffled and gap.old_end < known.end + SLACK)
        return gap
