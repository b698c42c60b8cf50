"""`diagnose`."""

from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from cachecliff import settings
from cachecliff.api.logs import Log, read_log
from cachecliff.errors import InputError
from cachecliff.report.diagnosis import text
from cachecliff.report.headroom.replay import replay_warnings
from cachecliff.reuse.controls import Replay
from cachecliff.reuse.diagnosis.causes import Account, Causes, Tally, account_of
from cachecliff.reuse.diagnosis.gate import FORMAT, VERSION, Baseline, Gate, GateLimits, judge
from cachecliff.traces import Trace
from cachecliff.traces.details import read_detailed
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.read import Progress

if TYPE_CHECKING:
    from pandas import DataFrame

REPLAY_KEYS = ("gpu_tokens", "gpu_blocks", "interleave", "requests")
_COUNTS = ("requests", "prompt_tokens", "hit_tokens", *(cause.name for cause in fields(Causes)))


@dataclass(frozen=True, repr=False)
class Diagnosis(Account):
    warnings: tuple[str, ...]
    advice: tuple[str, ...]
    gate: Gate | None

    def __repr__(self) -> str:
        missed = ", ".join(f"{cause}={tokens:_}" for cause, tokens in vars(self.missed_tokens).items())
        worst = "".join(
            f"\n    {each.kind} in {each.where}: {each.recoverable_tokens:_} tokens,"
            for each in self.breaks[:3]
        )
        return (
            f"Diagnosis(requests={self.requests:_}, prompt_tokens={self.prompt_tokens:_}, "
            f"hit_rate={self.hit_rate:.4f}, evidence={self.evidence},\n  missed_tokens=({missed}),\n"
            f"  breaks=[{worst}{' ...' * (len(self.breaks) > 3)}])"
        )

    def as_dict(self) -> dict[str, Any]:
        """What `cachecliff diagnose --json` prints. It never holds prompt text."""
        plain = asdict(replace(self, breaks=tuple(replace(each, excerpt=None) for each in self.breaks)))
        for each in plain["breaks"]:
            del each["excerpt"]
        for each, tally in zip(
            (*plain["groups"], *plain["periods"]), (*self.groups, *self.periods), strict=True
        ):
            each["hit_rate"] = tally.hit_rate
        return {"format": FORMAT, "version": VERSION, "hit_rate": self.hit_rate} | plain

    def to_frame(self) -> "DataFrame":
        """The breaks."""
        columns = "fault kind group where since requests recoverable_tokens unlimited_tokens fix".split()  # noqa: SIM905
        return _frame([[getattr(each, name) for name in columns] for each in self.breaks], columns)

    def groups_frame(self) -> "DataFrame":
        return _frame([[each.group, *_counts(each)] for each in self.groups], ["group", *_COUNTS])

    def periods_frame(self) -> "DataFrame":
        rows = [[each.start.request, each.start.seconds, *_counts(each)] for each in self.periods]
        return _frame(rows, ["start_request", "start_s", *_COUNTS])


def _counts(tally: Tally) -> list[int]:
    return [tally.requests, tally.prompt_tokens, tally.hit_tokens, *vars(tally.missed_tokens).values()]


def _frame(rows: list[list[Any]], columns: list[str]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(rows, columns=columns)


def diagnose(
    log: Log,
    *,
    by: str | None = None,
    show_text: bool = False,
    progress: Progress | None = None,
    **keys: Any,
) -> Diagnosis:
    """Why the prompts of a log miss the cache. Each keyword is the flag of its name.

    A Trace holds only block ids, so give the log itself to have its breaks found. With `show_text`, each break
    has an `excerpt` of prompt text.
    """
    settings.refuse_unknown({key: keys[key] for key in keys.keys() - REPLAY_KEYS}, ReadOptions, GateLimits)
    limits = settings.build(GateLimits, keys)
    baseline = Baseline.read(limits.baseline) if limits.baseline else None
    if baseline and not settings.given(keys, Replay).keys() & {"gpu_tokens", "gpu_blocks"}:
        keys["gpu_tokens"] = baseline.gpu_tokens
    replay, reading = settings.build(Replay, keys), settings.given(keys, ReadOptions)
    if by and isinstance(log, Trace):
        raise InputError("a Trace keeps no fields to group by. Give diagnose the log's path.")
    if keys.get("cache_generated") or (isinstance(log, Trace) and log.tree.generated_counts is not None):
        raise InputError("diagnose replays prompts only. Leave out cache_generated.")
    whole, details = (
        (read_log(log, reading), None)
        if isinstance(log, Trace)
        else read_detailed(log, by=by, progress=progress, **reading)
    )
    trace = replay.of(whole)
    if not trace.prompt_tokens.any():
        raise InputError("every prompt in the log is empty, so none can miss. Check which column holds them.")
    account = text.explained(account_of(trace, details, replay.blocks(trace), by, show_text), trace)
    warnings = replay_warnings(trace, account.oversized)
    if gate := judge(account, limits, baseline):
        gate = replace(gate, failures=tuple(text.failures(gate, account)))
    advice = tuple(text.advice(account, has_size=(replay.gpu_tokens, replay.gpu_blocks) != (None, None)))
    return Diagnosis(**vars(account), warnings=warnings, advice=advice, gate=gate)
