"""The step that sums up the headroom study."""

from dataclasses import dataclass
from pathlib import Path

from cachecliff.documents import read_yaml
from cachecliff.evidence import Evidence, Summary, weakest
from cachecliff.files import json_bytes
from cachecliff.records import Json, encode
from cachecliff.report.headroom_findings import (
    STREAMS,
    Replays,
    TraceCounts,
    claims,
    findings,
    trace_claims,
)
from cachecliff.runner.sources import how_to_supply, read_pins
from cachecliff.studies.headroom.steps import read_counts, to_show


@dataclass(frozen=True)
class HeadroomSummary(Summary):
    """`streams` gives the id of the trace that stands for each of the publication's."""

    shown: list[str]
    evidence: Evidence
    streams: dict[str, str]
    credits: dict[str, str]


def summarise(*, traces: list[Path], publication: Path, pins: Path, summary: Path, own: bool = False) -> None:
    """A study of one's `own` makes no claim about the publication."""
    results, pinned = list(map(read_counts, traces)), read_yaml(pins)
    streams = {t.source: t for t in reversed(results) if isinstance(t, TraceCounts) and t.source in STREAMS}
    streams = {} if own else streams
    both, shown = (
        Replays(publication, read_yaml(publication).get("figures", {}), streams),
        to_show(results),
    )
    content = HeadroomSummary(
        findings=tuple(findings(both, shown)),
        not_run=tuple(
            f"{trace.title} was not run. {how_to_supply(trace.source, read_pins(pins)[trace.source])}"
            for trace in results
            if trace.source and not trace.run
        ),
        claims=(
            *(() if own else claims(both)),
            *(claim for trace in shown for claim in trace_claims(both, trace)),
        ),
        shown=[trace.id for trace in shown],
        evidence=weakest([Evidence.MEASURED, *(trace.answer["evidence"] for trace in shown)]),
        streams={stream: trace.id for stream, trace in streams.items()},
        credits={trace.id: _credit(pinned.get(trace.source or "", {})) for trace in shown},
    )
    summary.write_bytes(json_bytes(encode(content)))


def _credit(pin: Json) -> str:
    return str(pin.get("credit", "")) + (f" Licence: {pin['licence']}." if "licence" in pin else "")
