"""The headroom steps: replay one trace, draw them all, and sum up."""

from dataclasses import asdict, dataclass
from pathlib import Path

from cachecliff.api.headroom import headroom
from cachecliff.documents import read_yaml
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence, Summary, weakest
from cachecliff.files import json_bytes, read_json
from cachecliff.records import Json, decode, encode
from cachecliff.report.headroom_findings import (
    STREAMS,
    Replays,
    TraceCounts,
    TraceResult,
    claims,
    findings,
    trace_claims,
)
from cachecliff.runner.sources import how_to_supply, read_pins
from cachecliff.studies.headroom.config import CONTROLS, read_keys
from cachecliff.studies.inputs import read_logs

# The cases that stand beside a whole trace in the figure.
_DRAWN_CASES = {
    ("mooncake", "published"): "first {requests:,}, as published",
    ("wildchat", "published"): "back to back",
}


def replay_trace(
    *, logs: list[Path], publication: Path, counts: Path, name: str, settings: Json, gpu_tokens: int
) -> None:
    """Without `logs`, the source could not be had, and the result says only that."""
    result = TraceResult(name, settings.get("title", name), settings.get("source"), bool(logs))
    if logs:
        try:
            cases = read_yaml(publication)["cases"].get(result.source, {})
            result = _replayed(result, logs, settings, gpu_tokens, cases)
        except InputError as error:
            raise InputError(
                f"headroom.traces.{name}: {error} (In the config, --some-flag is some_flag.)"
            ) from None
    counts.write_bytes(json_bytes(encode(result)))


def _replayed(
    head: TraceResult, logs: list[Path], settings: Json, gpu_tokens: int, cases: Json
) -> TraceCounts:
    whole = read_logs(logs, read_keys(settings))
    controls = {key: settings[key] for key in CONTROLS if key in settings}
    answer = headroom(whole, gpu_tokens=gpu_tokens, **controls)
    return TraceCounts(
        **vars(head),
        gpu_tokens=gpu_tokens,
        answer=answer.as_dict(),
        cases={case: headroom(whole, **flags).as_dict() for case, flags in cases.items()},
        controls=answer.controls,
        curve=answer.curve_points,
    )


def read_counts(path: Path) -> TraceResult:
    given = read_json(path)
    return decode(TraceCounts if given["run"] else TraceResult, given, path)


def to_show(traces: list[TraceResult]) -> list[TraceCounts]:
    """The examples are there to show the page, so they appear only when no real trace was run."""
    run = [trace for trace in traces if isinstance(trace, TraceCounts)]
    return [trace for trace in run if trace.answer["evidence"] != Evidence.SYNTHETIC] or run


def draw(*, traces: list[Path], by_trace: list[Path], curves: list[Path], controls: list[Path]) -> None:
    from cachecliff.report.headroom import figures

    shown = to_show(list(map(read_counts, traces)))
    if not shown:
        raise InputError("headroom.traces: no trace could be had. Keep the example, or set `headroom: null`.")
    bars, series = [], []
    for trace in shown:
        answers = {
            label.format(**answer): answer
            for case, answer in trace.cases.items()
            if (label := _DRAWN_CASES.get((trace.source or "", case)))
        } | {f"all in {trace.answer['order']} order": trace.answer}
        bars += [
            figures.TraceBar(
                f"{trace.title}, {label}",
                each["evidence"],
                each["flat"]["gpu_hit_rate"],
                each["flat"]["headroom_pp"],
            )
            for label, each in answers.items()
        ]
        series.append(
            figures.TraceCurves(
                trace.title,
                trace.answer["evidence"],
                list(map(asdict, trace.curve)),
                list(map(asdict, trace.controls)),
            )
        )
    figures.by_trace(bars).write(by_trace)
    figures.curves(series, shown[0].gpu_tokens).write(curves)
    figures.controls(series).write(controls)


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
