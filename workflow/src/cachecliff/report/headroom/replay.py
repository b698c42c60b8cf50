"""What every replay of a log assumes and warns of, in words."""

import textwrap
from collections.abc import Sequence

from cachecliff.report.terminal import WIDTH
from cachecliff.reuse.offload import Oversized
from cachecliff.traces import SourceFile, Trace

MORE = "-v adds the assumptions and the digests of the files."
_LISTED_FILES = 30


def order_in_words(trace: Trace) -> str:
    if trace.order == "time":
        order = "in time order, with ties in the order of the files"
    elif trace.order != "file":
        order = f"with {trace.order.split()[0]} conversations taking turns"
    elif trace.conversations is None:
        order = "in the order of the files"
    else:
        order = (
            "in the order of the files. If that is one conversation after another, it flatters the GPU "
            "cache: --interleave N runs N at once"
        )
    return f"Requests were replayed {order}."


def replay_assumptions(trace: Trace, warmup: int = 0) -> tuple[str, ...]:
    start = f"is warmed by the first {warmup:,} requests, which are not counted" if warmup else "starts empty"
    kept = (
        "prompts only" if trace.tree.generated_counts is None else "prompts and, in the engine count, replies"
    )
    return (
        order_in_words(trace),
        f"One LRU cache serves all requests, one at a time. It {start}, fetches on demand and keeps {kept}. "
        "The room that running requests take is not modelled.",
    )


def replay_warnings(trace: Trace, oversized: Oversized | None) -> tuple[str, ...]:
    """What changes the meaning of the answer, and so is always shown."""
    warnings = list(trace.warnings)
    if trace.order == "file" and trace.conversations is not None:
        warnings.append(order_in_words(trace))
    if oversized:
        some = "1 prompt is" if oversized.requests == 1 else f"{oversized.requests:,} prompts are"
        share = f"{oversized.token_share:.0%}" if oversized.token_share >= 0.01 else "under 1%"
        warnings.append(
            f"{some} longer than the GPU cache, with {share} of the prompt tokens. vLLM cannot run such a "
            f"prompt, but the counts include it. The longest has {oversized.longest_tokens:,} tokens: give "
            "your server's cache with --gpu-tokens."
        )
    return tuple(warnings)


def fine_print(assumptions: Sequence[str], sources: Sequence[SourceFile]) -> tuple[str, str]:
    notes = (
        textwrap.fill(f"- {note}", WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for note in assumptions
    )
    digests = [f"{source.sha256}  {source.name}" for source in sources[:_LISTED_FILES]]
    if unlisted := len(sources[_LISTED_FILES:]):
        digests.append(f"and {unlisted:,} more files, which --json lists")
    return "\n".join(("Assumptions", *notes)), "\n".join(("SHA-256", *digests))
