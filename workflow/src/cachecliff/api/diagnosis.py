"""`headroom` and `diagnose`."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

from cachecliff import reuse, units
from cachecliff.errors import InputError
from cachecliff.report.headroom.text import explained
from cachecliff.reuse import Headroom
from cachecliff.reuse.answer import blocks_in_cache, check_sizes
from cachecliff.traces import Trace

if TYPE_CHECKING:
    from cachecliff.reuse.diagnosis.answer import Diagnosis
    from cachecliff.traces.read import Paths

Count = int | str
"""A whole number, or as the command line spells it: "131,072" or "64k"."""


def _counts(**given: Count | None) -> dict[str, Any]:
    for name, count in given.items():
        if not isinstance(count, Integral | str | None):
            raise InputError(
                f'{name}: sizes and counts must be integers, not {count!r}. Write 100_000 or "100k".'
            )
    return {name: units.count(count) if isinstance(count, str) else count for name, count in given.items()}


def headroom(
    trace: Trace,
    *,
    gpu_tokens: Count | None = None,
    gpu_blocks: Count | None = None,
    tier_tokens: Count | None = None,
    warmup: Count = 0,
    optimal: bool = False,
    order: str | None = None,
    interleave: Count | None = None,
    requests: Count | None = None,
    regroup: Count | None = None,
) -> Headroom:
    """The most that offload could add to a GPU cache, of 65,536 tokens by default. Each argument is a flag's."""
    if not isinstance(trace, Trace):
        raise InputError("headroom takes a Trace. Read the log first: headroom(read_trace(path)).")
    sizes = _counts(gpu_tokens=gpu_tokens, gpu_blocks=gpu_blocks, tier_tokens=tier_tokens, warmup=warmup)
    controls = _counts(interleave=interleave, requests=requests, regroup=regroup)
    return explained(reuse.headroom(trace, optimal=optimal, order=order, **sizes, **controls), trace)


def diagnose(
    log: "Paths | Trace",
    *,
    by: str | None = None,
    gpu_tokens: Count | None = None,
    gpu_blocks: Count | None = None,
    interleave: Count | None = None,
    requests: Count | None = None,
    show_text: bool = False,
    **options: Any,
) -> "Diagnosis":
    """Why the prompts of a log miss the cache. `options` are those of `read_trace`, such as `tokenizer`.

    A Trace holds only block ids, so give the log itself to have its breaks found. With `show_text`, each break
    has an `excerpt` of prompt text.
    """
    from cachecliff.report.diagnosis.advice import advised
    from cachecliff.reuse.diagnosis.answer import diagnose_trace
    from cachecliff.traces.details import read_detailed

    sizes = _counts(gpu_tokens=gpu_tokens, gpu_blocks=gpu_blocks)
    controls = _counts(interleave=interleave, requests=requests)
    check_sizes(**sizes, tier_tokens=None, warmup=0)
    if isinstance(log, Trace) and (by or options):
        raise InputError("a Trace has been read already and keeps no fields. Give diagnose the log's path.")
    if options.get("cache_generated") or (isinstance(log, Trace) and log.tree.generated_counts is not None):
        raise InputError("diagnose replays prompts only. Leave out cache_generated.")
    whole, details = (log, None) if isinstance(log, Trace) else read_detailed(log, by=by, **options)
    trace = reuse.arrange(whole.served(), **controls)
    if not trace.prompt_tokens.any():
        raise InputError("every prompt in the log is empty, so none can miss. Check which column holds them.")
    blocks = blocks_in_cache(**sizes, block_tokens=trace.block_tokens)
    return advised(diagnose_trace(trace, whole, details, blocks, by, show_text), trace)
