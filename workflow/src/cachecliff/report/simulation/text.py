"""What `cachecliff simulate` prints, and the tables that its page shares."""

import math

from cachecliff.report.simulation import notes
from cachecliff.report.simulation.answer import Simulation
from cachecliff.report.sizing.timing import error_in_words
from cachecliff.report.terminal import Table, blocks, columns, paragraphs
from cachecliff.units import show_number, show_seconds
from cachecliff.wording import counted


def latency_table(simulation: Simulation) -> Table:
    rows = {"TTFT": simulation.ttft_s, "TPOT": simulation.tpot_s, "End to end": simulation.e2e_s}
    return [
        ["Latency", "Mean", "p50", "p90", "p99"],
        *(
            [
                name,
                *(
                    "–" if math.isnan(seconds) else show_seconds(seconds)
                    for seconds in vars(latency).values()
                ),
            ]
            for name, latency in rows.items()
        ),
    ]


def cache_table(simulation: Simulation) -> Table:
    run = simulation._run
    tokens, each = run.layout.gpu_cache_tokens, "rank" if run.deployment.ranks > 1 else "replica"
    sizes = [
        "no limit" if tokens is None else f"{tokens:,} tokens a {each}",
        *(notes.tier_size(run, depth) for depth in run.layout.depths[1:]),
    ]
    rows = zip(simulation.hit_shares.items(), sizes, run.busy_shares, strict=True)
    table = [["Cache", "Size", "Hits", "Busy"]]
    table += [
        [name, size, f"{hits:.1%}", f"{min(busy, 1):.0%}" * (name != "hbm")]
        for (name, hits), size, busy in rows
    ]
    return table if len(sizes) > 1 else [row[:3] for row in table]


def throughput(simulation: Simulation) -> str:
    return (
        f"The run took {show_seconds(simulation.duration_s)} and gave {show_number(simulation.output_tokens_per_s)} "
        f"output tokens a second, with {counted(simulation.preemptions, 'preemption')}."
    )


def accuracy(simulation: Simulation) -> str:
    if not simulation.expected_error:
        return "The times rest on your step-time file, whose error is not known here."
    return error_in_words(simulation.expected_error)


def in_words(simulation: Simulation, verbose: bool = False) -> str:
    run = simulation._run
    sources = (f"{source.name}: SHA-256 {source.sha256}" for source in run.workload.trace.sources)
    return blocks(
        paragraphs([notes.headline(run), *simulation.warnings]),
        columns(latency_table(simulation)),
        columns(cache_table(simulation)),
        paragraphs(
            [
                notes.setting(run),
                throughput(simulation),
                f"Evidence: {simulation.evidence}. {accuracy(simulation)}",
            ]
        ),
        paragraphs([*simulation.assumptions, *sources] if verbose else ["-v gives the assumptions."]),
    )
