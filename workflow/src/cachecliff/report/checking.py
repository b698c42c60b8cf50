"""A prediction beside a real run, in words."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cachecliff.calibration.benchmarks import Benchmark
from cachecliff.calibration.sent import follows_log
from cachecliff.calibration.verdict import Metric, RunCheck
from cachecliff.receipts.checks import printable
from cachecliff.report.terminal import Table, blocks, columns, paragraphs
from cachecliff.simulator import Deployment
from cachecliff.traces import Trace
from cachecliff.units import show_number, show_seconds, show_span
from cachecliff.wording import counted, listed, that_hold

TITLES = {
    "ttft_mean_s": "Mean TTFT",
    "ttft_p99_s": "p99 TTFT",
    "tpot_mean_s": "Mean TPOT",
    "output_tokens_per_s": "Output tokens/s",
}
_PARTS = {"cache": "Hit rate", "prefill": "Prefill", "queue": "Queue", "decode": "Decode step"}
_PLACES = {"cache": "the cache", "prefill": "prefill", "decode": "decode", "queue": "the queue"}
_WAYS_OUT = {
    "cache": "Check that the server caches prefixes, started cold, and has the cache size and tiers that you gave.",
    "prefill": "Check the GPU, --tp and the types. If they are right, `cachecliff calibrate` fits this run.",
    "queue": "Check --max-num-seqs, --max-num-batched-tokens and --gpu-blocks against the server's own.",
}
OTHER_CACHE_SHARE = 0.05
LONG_REPLAY_S = 3600


def shown(key: str, value: float) -> str:
    return show_number(value) if key.endswith("per_s") else show_seconds(value)


def _factor(one: Metric) -> float:
    return max(one.measured / one.predicted, one.predicted / one.measured)


def _furthest(found: RunCheck) -> str:
    missed = {key: one for key, one in found.metrics.items() if one.position in ("near", "outside")}
    key = max(missed, key=lambda key: (missed[key].position == "outside", _factor(missed[key])))
    name, one = TITLES[key][0].lower() + TITLES[key][1:], missed[key]
    return (
        f"the {name} was {shown(key, one.measured)}, against a predicted {shown(key, one.predicted)} "
        f"({shown(key, one.low)} to {shown(key, one.high)})"
    )


def failures_in_words(benchmark: Benchmark) -> str:
    sent = benchmark.sent
    total = max(len(sent), int(sent.counted.sum()) + benchmark.failures)
    cause = f", most often with: {printable(sent.usual_error):.200}" if sent.usual_error else ""
    return f"{benchmark.failures:,} of {counted(total, 'request')} failed{cause.rstrip('.')}"


def _other_lengths(found: RunCheck) -> str:
    if not (joined := found.joined) or not (joined.other_prompts or joined.other_replies):
        return ""
    total = int(found.benchmark.sent.counted.sum())
    if not joined.other_prompts:
        return (
            f"{joined.other_replies:,} of {total:,} replies had other lengths than the log's. Send ignore_eos"
        )
    return (
        f"{joined.other_prompts:,} of {total:,} prompts had other lengths than the log's, typically "
        f"{joined.length_ratio:.2g} times as long. Give the load generator the server's tokenizer, and this log"
    )


def _other_hits(found: RunCheck) -> str:
    off = (one for one in found.parts if one.name == "cache" and one.off)
    return "".join(
        f"the hit rate was {one.measured:.1%}, against a predicted {one.predicted:.1%}" for one in off
    )


def _doubts(found: RunCheck) -> dict[str, str]:
    served = found.scraped and found.scraped.requests
    said = {
        "failures": failures_in_words(found.benchmark),
        "other traffic": f"the server answered {served or 0:,.0f} requests meanwhile, so it had other traffic",
        "lengths": _other_lengths(found),
        "few requests": f"only {counted(int(found.benchmark.sent.counted.sum()), 'request')} were answered",
        "hits": _other_hits(found),
        "near": "near" in found.doubts and f"{_furthest(found)}, which chance could explain. Run for longer",
    }
    return {doubt: str(said[doubt]) for doubt in found.doubts}


def _where(found: RunCheck) -> list[str]:
    if not found.misses:
        return []
    unsplit = {"prefill", "queue"} <= set(found.misses) and not any(
        one.name == "queue" for one in found.parts
    )
    places = [_PLACES[name] for name in found.misses if not (unsplit and name in ("prefill", "queue"))]
    where = ", and in ".join(filter(None, [listed(places), "prefill or the queue" * unsplit]))
    return [f"The miss lies in {where}.", _WAYS_OUT.get(found.misses[0], _WAYS_OUT["prefill"])]


def answer_of(found: RunCheck) -> tuple[str, ...]:
    if found.verdict == "agrees":
        return ("The server agrees with the prediction: every judged figure lies in its range.",)
    if found.verdict == "inconclusive":
        why = next(iter(_doubts(found).values()), "the result has none of the predicted figures")
        return (f"Inconclusive: {why}.", *(_where(found)[:1] if found.doubts == ("near",) else ()))
    if "hits" in found.doubts:
        return (f"The server disagrees with the prediction: {_other_hits(found)}.", *_where(found))
    if not any(one.position == "outside" for one in found.metrics.values()):
        return (
            f"The server disagrees with the prediction: it answered {counted(found.forecast.refused, 'request')} that "
            "the simulated one refuses. Check the model, --max-model-len and the cache's size.",
        )
    return (f"The server disagrees with the prediction: {_furthest(found)}.", *_where(found))


def sent_line(benchmark: Benchmark, span_s: float) -> str:
    sent = benchmark.sent.take(benchmark.sent.counted)
    how = "all at once"
    if benchmark.clients and benchmark.clients < len(sent):
        how = f"from {counted(benchmark.clients, 'client')} at a time"
    elif span_s:
        how = f"over {show_span(span_s)}, {show_number(len(sent) / span_s)} a second"
    others = len(benchmark.sent) - len(sent) - int(benchmark.sent.failed.sum())
    left_out = {
        f"{benchmark.failures:,} that failed": benchmark.failures,
        f"{others:,} that warmed up or were cut off": others,
    }
    return (
        f"Load: {counted(len(sent), 'request')} sent by {benchmark.tool} {how}, with a mean of "
        f"{sent.prompt_tokens.mean():,.0f} tokens in and {sent.output_tokens.mean():,.0f} out. "
        f"Left out: {listed(that_hold(left_out)) or 'nothing'}."
    )


def _other_cache(found: RunCheck) -> str:
    real, ours = found.scraped and found.scraped.cache_tokens, found.forecast.cache_tokens
    if not (found.scraped and real and ours) or abs(real / ours - 1) < OTHER_CACHE_SHARE:
        return ""
    block = int(found.scraped.block_tokens or 16)
    return (
        f"The server's cache holds {real:,.0f} tokens and the simulated one {ours:,}. To simulate the real one, add "
        f"--gpu-blocks {int(real) // block + 1} --block-size {block}."
    )


def findings_of(found: RunCheck) -> tuple[str, ...]:
    """What the run shows beside its verdict."""
    benchmark, joined, told = found.benchmark, found.joined, " ".join(answer_of(found))
    noticed = [
        *_doubts(found).values(),
        benchmark.failures and failures_in_words(benchmark),
        _other_lengths(found),
        _other_hits(found),
    ]
    said: dict[str, object] = {
        f"{one[0].upper()}{one[1:]}.": one not in told for one in noticed if isinstance(one, str) and one
    }
    if joined:
        said[f"The result has {len(benchmark.sent):,} requests and the log {joined.logged_requests:,}."] = (
            len(benchmark.sent) != joined.logged_requests
        )
    return that_hold(said | {_other_cache(found): _other_cache(found)})


def warnings_of(
    found: RunCheck, deployment: Deployment, log: Trace | None, untested: Sequence[str]
) -> tuple[str, ...]:
    benchmark, sent = found.benchmark, found.benchmark.sent
    hit = np.nansum(sent.cached_tokens) or benchmark.hit_rate or (found.scraped and found.scraped.hit_rate)
    reports_hits = np.isfinite(sent.cached_tokens).any() or benchmark.hit_rate is not None
    reports_hits |= bool(found.scraped and found.scraped.hit_rate is not None)
    unshared = not log and not benchmark.shared_prefixes
    said = {
        "The result is a summary, so the lengths were drawn and the range is wider. Save each request for a "
        "closer test.": not (sent.has_times or log),
        "The result kept no start times, so they were drawn at its rate, and the range spans several draws.": not (
            benchmark.clients or sent.has_starts or follows_log(benchmark, log)
        ),
        "The hits were taken from the server's own count. To test them too, give the replayed trace as --log.": (
            unshared and hit
        ),
        "Nothing says what the prompts shared, so none is taken to hit. If some did, give --log or --metrics.": (
            unshared and not reports_hits
        ),
        "The hits are not compared, because the server did not report them. Give --metrics, or start vLLM with "
        "--enable-prompt-tokens-details or SGLang with --enable-cache-report.": log
        and log.block_count
        and not reports_hits,
        "The benchmark used SGLang's own API, and vLLM was simulated. Add --engine sglang.": (
            "sglang" in benchmark.features and deployment.engine != "sglang"
        ),
        f"No measurement covers {listed(untested)}, so the range is wider.": untested,
    }
    return (*findings_of(found), *that_hold(said))


def metrics_table(found: RunCheck) -> Table:
    rows = [["", "Measured", "Predicted", "Range", ""]]
    for key, one in found.metrics.items():
        values = [shown(key, value) for value in (one.measured, one.predicted, one.low, one.high)]
        position = "too few requests to judge" if one.position == "not judged" else one.position
        rows.append([TITLES[key], *values[:2], " to ".join(values[2:]), position])
    for part in (part for part in found.parts if part.name != "decode"):
        pair = (
            f"{value:.1%}" if part.name == "cache" else show_seconds(value)
            for value in (part.measured, part.predicted)
        )
        rows.append([_PARTS[part.name], *pair, "", "differs" * part.off])
    for title, name in (("Cache tokens", "cache_tokens"), ("Preemptions", "preemptions")):
        real, ours = getattr(found.scraped, name, None), getattr(found.forecast, name)
        if real is not None:
            rows.append([title, f"{real:,.0f}", "" if ours is None else f"{ours:,}", "", ""])
    return rows


def run_in_words(found: RunCheck, answer: Sequence[str], load: str, warnings: Sequence[str]) -> str:
    table = metrics_table(found)
    table[0][1:3] = ["Measured", "Predicted [modelled]"]
    return blocks(
        paragraphs([" ".join(answer)]),
        columns(table),
        paragraphs([f"{found.benchmark.place}. {load}", *warnings]),
    )


def overview(runs: Sequence[RunCheck], verbose: bool) -> list[str]:
    """For several runs: each figure as a multiple of its prediction."""
    if len(runs) < 2:
        return []
    tally = listed(
        [f"{verdict} in {count}" for verdict, count in Counter(run.verdict for run in runs).items()]
    )
    rows = [
        [
            run.benchmark.place,
            run.verdict,
            *(
                f"{one.measured / one.predicted:.2f}×" if (one := run.metrics.get(key)) else ""
                for key in TITLES
            ),
        ]
        for run in runs
    ]
    lead = (
        f"Of {len(runs)} runs, the verdict is {tally}. Each figure is shown as a multiple of its prediction."
    )
    last = "" if verbose else "The worst run follows. Add -v for all of them."
    return [blocks(paragraphs([lead]), columns([["Run", "Verdict", *TITLES.values()], *rows]), last)]


def replay_notes(log: Trace, replay: Trace, turns: bool) -> tuple[str, ...]:
    span_s = 0 if replay.times_s is None else replay.times_s.max()
    said = {
        f"The replay takes {show_span(span_s)}. For less, give --window 10min.": span_s > LONG_REPLAY_S,
        "The log has no times, so the command sends it from a fixed number of clients.": replay.times_s
        is None,
        "The log has lengths alone, so the prompts will share nothing.": not replay.block_count,
        "aiperf puts the server's own replies into each later turn, so more may hit than in the log.": turns,
    }
    return (*that_hold(said), *(note for note in log.warnings if "lengths alone" not in note))
