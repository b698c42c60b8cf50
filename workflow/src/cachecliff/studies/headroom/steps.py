"""The headroom steps: replay one trace, and draw them all."""

from dataclasses import asdict
from pathlib import Path

from cachecliff.api.headroom import headroom
from cachecliff.documents import read_yaml
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.files import json_bytes, read_json
from cachecliff.records import Json, decode, encode
from cachecliff.report.headroom_findings import TraceCounts, TraceResult
from cachecliff.studies.headroom.config import CONTROLS, read_keys
from cachecliff.studies.headroom.logs import read_logs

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
