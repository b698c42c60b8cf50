"""The headroom publication's figures beside ours, and the findings in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.evidence import Claim, Evidence, Finding, Status, status_of
from cachecliff.records import Document, Json
from cachecliff.reuse.sweeps import ControlPoint, CurvePoint

_SUMMARY = "headroom/summary.json"
STREAMS = {"mooncake": ("Mooncake", Evidence.MEASURED), "wildchat": ("WildChat", Evidence.RECONSTRUCTED)}
_FIGURES = {
    "first_lookup_share": ("first-lookup share", "", "first_lookup_share", 1),
    "reachable_share": ("share of reachable hits", "%", "reachable_share", 100),
    "headroom": ("headroom", "points", "headroom_pp", 1),
}


@dataclass(frozen=True)
class TraceResult(Document):
    """A trace that was not `run`, because its source could not be had, has no more than this."""

    KIND = "headroom-trace"
    id: str
    title: str
    source: str | None
    run: bool


@dataclass(frozen=True)
class TraceCounts(TraceResult):
    """`answer` is as `cachecliff headroom --json` gives it, and so is each of the publication's `cases`."""

    gpu_tokens: int
    answer: Json
    cases: dict[str, Json]
    controls: list[ControlPoint]
    curve: list[CurvePoint]


@dataclass(frozen=True)
class Replays:
    """The publication's figures, and our replay of each of its two streams that could be had."""

    path: Path
    figures: Json
    traces: dict[str, TraceCounts]

    def published(self, key: str) -> tuple[float, float]:
        try:
            value, tolerance = self.figures[key]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path}: needs `{key}: [value, tolerance]` under `figures`.") from error
        return value, tolerance

    def ours(self, stream: str, case: str, key: str = "headroom_pp", scale: int = 1) -> float | None:
        if stream not in self.traces:
            return None
        answer = self.traces[stream].cases[case]
        value: float = scale * (answer | answer["flat"])[key]
        return value

    def claim(self, key: str, title: str, unit: str, ours: float | None, note: str = "") -> Claim:
        stream = key.partition(".")[0]
        value, tolerance = self.published(key)
        evidence = STREAMS[stream][1] if stream in STREAMS else Evidence.RECONSTRUCTED
        source = f"headroom/traces/{self.traces[stream].id}.json" if stream in self.traces else _SUMMARY
        status = status_of(value, ours, evidence, tolerance)
        return Claim(f"headroom.{key}", title, unit, value, ours, evidence, status, source, note)

    def control(self, stream: str, case: str, title: str) -> Claim:
        """Judged against the figure that it corrects."""
        claim = self.claim(f"{stream}.headroom", f"Control: {title}", "points", self.ours(stream, case))
        note = f"The publication did not run this. Its figure for the stream is {claim.published}."
        return replace(claim, id=f"headroom.{stream}.{case.replace('-', '_')}", published=None, note=note)


def claims(both: Replays) -> Iterator[Claim]:
    notes = {
        "mooncake": "It is for a larger GPU cache than the publication states, because the trace's blocks are "
        "larger than it took them to be. The controls have the stated cache.",
        "wildchat": "Its sample is not public. Ours is another, replayed one conversation after another.",
    }
    for stream, (name, _) in STREAMS.items():
        for figure, (title, unit, key, scale) in _FIGURES.items():
            ours = both.ours(stream, "published", key, scale)
            yield both.claim(f"{stream}.{figure}", f"{name}: {title}", unit, ours, notes[stream])
    small, large = both.ours("wildchat", "small-blocks"), both.ours("wildchat", "published")
    yield both.claim("wildchat.headroom_16", "WildChat: headroom in 16-token blocks", "points", small)
    yield both.claim("wildchat.headroom_64", "WildChat: headroom regrouped to 64", "points", large)

    def share_of_gap(small: float | None, large: float | None, mooncake: float | None) -> float | None:
        return (
            None
            if small is None or large is None or mooncake is None
            else 100 * (large - small) / (mooncake - small)
        )

    theirs = share_of_gap(
        *(
            both.published(key)[0]
            for key in ("wildchat.headroom_16", "wildchat.headroom_64", "mooncake.headroom")
        )
    )
    yield both.claim(
        "block_size_share",
        "Share of the gap that block size explains",
        "%",
        share_of_gap(small, large, both.ours("mooncake", "published")),
        f"The publication gives no formula. Ours, the change over the gap, gives {theirs:.2f} from its "
        "figures.",
    )
    yield both.claim(
        "mooncake.block_tokens",
        "Mooncake: block size",
        "tokens",
        both.ours("mooncake", "whole", "block_tokens"),
        "Ours is the only size that fits every row's length and id count.",
    )
    yield both.control("mooncake", "true-blocks", "the Mooncake slice at its true block size")
    yield both.control("wildchat", "true-blocks", "WildChat regrouped to Mooncake's true block size")
    yield both.control("mooncake", "whole", "the whole Mooncake trace")
    yield both.control("wildchat", "time-order", "WildChat in time order")


def _too_long(answer: Json) -> str:
    """A sentence to follow a trace's figure, if prompts that no engine could run are a real part of it."""
    if not (over := answer["oversized"]) or over["token_share"] < 0.01:
        return ""
    meaning = ", so the figure shows how much the traffic repeats, not what a server of this size would gain"
    return (
        f" {over['requests']:,} of its {answer['requests']:,} prompts, with {over['token_share']:.0%} of its "
        f"tokens, are longer than a {answer['gpu_blocks'] * answer['block_tokens']:,}-token cache. vLLM could "
        f"not run them{meaning if over['token_share'] >= 0.25 else ''}."
    )


def trace_claims(both: Replays, trace: TraceCounts) -> list[Claim]:
    """For a real log that the publication did not use. The id holds the cache's size, which the config sets."""
    evidence = Evidence(trace.answer["evidence"])
    if trace in both.traces.values() or evidence is Evidence.SYNTHETIC:
        return []
    return [
        Claim(
            f"headroom.{trace.id}.{count}_at_{trace.gpu_tokens}",
            f"{trace.title}: headroom, as {counter} counts",
            "points",
            None,
            trace.answer[count]["headroom_pp"],
            evidence,
            Status.ARITHMETIC_ONLY,
            f"headroom/traces/{trace.id}.json",
        )
        for count, counter in (("flat", "the publication"), ("engine", "an engine"))
    ]


def _ids(stream: str, *controls: str) -> tuple[str, ...]:
    return tuple(f"headroom.{stream}.{figure}" for figure in ("headroom", *controls))


def findings(both: Replays, shown: list[TraceCounts]) -> Iterator[Finding]:
    if "mooncake" in both.traces:
        sliced, whole = (both.traces["mooncake"].cases[case] for case in ("published", "whole"))
        text = (
            f"On the first {sliced['requests']:,} Mooncake requests, offload can add at most "
            f"{sliced['flat']['headroom_pp']:.3f} points of hit rate (published: "
            f"{both.published('mooncake.headroom')[0]}). But that figure needs a GPU cache of "
            f"{sliced['gpu_blocks'] * sliced['block_tokens']:,} tokens, not the stated "
            f"{whole['gpu_blocks'] * whole['block_tokens']:,}. At the stated size it is "
            f"{both.ours('mooncake', 'true-blocks'):.3f}, and over the whole trace "
            f"{whole['flat']['headroom_pp']:.3f}."
        )
        yield Finding(
            text + _too_long(whole),
            Evidence(whole["evidence"]),
            _ids("mooncake", "block_tokens", "true_blocks", "whole"),
        )
    if "wildchat" in both.traces:
        text = (
            f"On WildChat the headroom is {both.ours('wildchat', 'published'):.3f} points (published: "
            f"{both.published('wildchat.headroom')[0]}) if each conversation runs to its end before the next. "
            f"The same requests in their real order give {both.ours('wildchat', 'time-order'):.3f}."
        )
        answer = both.traces["wildchat"].answer
        yield Finding(text + _too_long(answer), Evidence(answer["evidence"]), _ids("wildchat", "time_order"))
    for trace in shown:
        if trace not in both.traces.values():
            answer = trace.answer
            yield Finding(
                f"On {trace.title} the headroom is {answer['flat']['headroom_pp']:.3f} points over "
                f"{answer['requests']:,} requests, or {answer['engine']['headroom_pp']:.3f} as an engine "
                f"counts.{_too_long(answer)}",
                Evidence(answer["evidence"]),
                tuple(claim.id for claim in trace_claims(both, trace)),
            )
