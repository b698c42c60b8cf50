"""A headroom answer in plain words, for the terminal and for the page. Imports nothing that draws."""

from typing import TYPE_CHECKING

from cachecliff.report.headroom.replay import MORE, fine_print
from cachecliff.report.terminal import blocks, paragraphs
from cachecliff.reuse.offload import Offload

if TYPE_CHECKING:
    from cachecliff.api.headroom import Headroom

HEADINGS = ("", "Engine (tokens)", "Flat (blocks)")
TWO_COUNTS = "Engine reuses the longest cached prefix, as vLLM does. Flat looks up each block in a plain LRU."


def verdict(answer: Offload) -> str:
    engine = answer.engine
    gpu = f"A GPU cache of {answer.gpu_blocks * answer.block_tokens:,} tokens"
    if not engine.reachable_tokens:
        return (
            "No prompt repeats a full block that an engine could reuse, so no cache of any size would help."
        )
    if engine.reachable_tokens == engine.gpu_hit_tokens:
        return f"Offload can add nothing. {gpu} already reaches the ceiling of {engine.ceiling:.1%}."
    sentences = [
        f"Offload can add at most {engine.headroom_pp:.3g} points of hit rate.",
        f"{gpu} serves {engine.gpu_hit_rate:.1%} of prompt tokens, and no cache can serve more than "
        f"{engine.ceiling:.1%}.",
        f"It takes {engine.captures[1].total_tokens:,} tokens of cache in all to capture "
        f"{engine.captures[1].percent}% of that headroom.",
    ]
    if engine.optimal_hit_tokens is not None:
        share = (engine.optimal_hit_tokens - engine.gpu_hit_tokens) / (
            engine.reachable_tokens - engine.gpu_hit_tokens
        )
        sentences.append(f"A perfect eviction policy would capture {share:.0%} of it with no more memory.")
    return " ".join(sentences)


def setting(answer: Offload) -> str:
    return (
        f"{answer.requests:,} requests in the {answer.log_format} format, and a GPU cache of "
        f"{answer.gpu_blocks:,} blocks of {answer.block_tokens} tokens."
    )


def count_rows(answer: Offload) -> list[tuple[str, str, str]]:
    """A label, then the engine count's figure, then the flat count's."""
    engine, flat = both = answer.engine, answer.flat

    def rates(label: str, of_engine: float | None, of_flat: float | None) -> list[tuple[str, str, str]]:
        shown = ["–" if rate is None else f"{rate:.2%}" for rate in (of_engine, of_flat)]
        return [] if of_engine is None and of_flat is None else [(label, shown[0], shown[1])]

    tier_tokens = (answer.tier_blocks or 0) * answer.block_tokens
    return [
        ("Looked up", f"{engine.prompt_tokens:,}", f"{flat.lookups:,}"),
        (
            "Miss in any cache",
            f"{engine.prompt_tokens - engine.reachable_tokens:,}",
            f"{flat.distinct_blocks:,}",
        ),
        ("Hit in the GPU cache", f"{engine.gpu_hit_tokens:,}", f"{flat.gpu_hits:,}"),
        *rates("Ceiling", *(count.ceiling for count in both)),
        *rates("GPU hit rate", *(count.gpu_hit_rate for count in both)),
        *rates("  as a share of the ceiling", *(count.reachable_share for count in both)),
        *rates("  with Belady's optimum", *(count.optimal_hit_rate for count in both)),
        *rates(f"  with a tier of {tier_tokens:,} tokens", *(count.tier_hit_rate for count in both)),
        ("Headroom, points", f"{engine.headroom_pp:.3f}", f"{flat.headroom_pp:.3f}"),
        *(
            (
                f"Tokens of cache for {ours.percent}% of it",
                f"{ours.total_tokens:,}" if engine.headroom_pp else "–",
                f"{theirs.total_tokens:,}" if flat.headroom_pp else "–",
            )
            for ours, theirs in zip(engine.captures, flat.captures, strict=True)
        ),
    ]


def in_words(answer: "Headroom", verbose: bool = False) -> str:
    rows = [HEADINGS, *count_rows(answer)]
    width = max(len(row[0]) for row in rows)
    return blocks(
        paragraphs([verdict(answer)]),
        paragraphs(f"Warning: {warning}" for warning in answer.warnings),
        paragraphs([f"{setting(answer)} Evidence: {answer.evidence}."]),
        "\n".join(f"{label:<{width}}  {engine:>17}  {flat:>15}" for label, engine, flat in rows),
        paragraphs([TWO_COUNTS, "" if verbose else MORE]),
        *(fine_print(answer.assumptions, answer.sources) if verbose else ()),
    )
