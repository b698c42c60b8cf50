"""A simulated run, written as each tool writes its own. `Measured` is what a client would have timed."""

import json
from dataclasses import dataclass, replace

import numpy as np


@dataclass
class Measured:
    start: np.ndarray
    ttft: np.ndarray
    tpot: np.ndarray
    prompt: np.ndarray
    output: np.ndarray
    cached: np.ndarray
    clients: int | None

    @classmethod
    def of(cls, run):
        times = run.arrival_s, run.first_token_s - run.arrival_s, np.nan_to_num(run.each_tpot_s)
        return cls(
            *times, run.prompt_tokens, run.output_tokens, run.cached_tokens, run.workload.clients or None
        )

    def slower(self, ttft=1, tpot=1):
        return replace(self, ttft=self.ttft * ttft, tpot=self.tpot * tpot)

    @property
    def latency(self):
        return self.ttft + self.tpot * (self.output - 1)

    def rows(self):
        columns = self.start, self.ttft, self.tpot, self.latency, self.prompt, self.output, self.cached
        return zip(*(column.tolist() for column in columns), strict=True)


def aiperf(one):
    records = []
    for number, (start, ttft, _, latency, prompt, output, cached) in enumerate(one.rows()):
        times = {"time_to_first_token": ttft, "request_latency": latency}
        counts = {"input_sequence_length": prompt, "output_sequence_length": output}
        metrics = {name: {"value": 1e3 * value, "unit": "ms"} for name, value in times.items()}
        metrics |= {
            name: {"value": value}
            for name, value in (counts | {"usage_prompt_cache_read_tokens": cached}).items()
        }
        metadata = {"session_num": number, "request_start_ns": 1_800_000_000 * 10**9 + round(start * 1e9)}
        records.append({"metadata": metadata, "metrics": metrics})
    return [records[at] for at in np.argsort(one.start + one.latency)]


def guidellm(one):
    requests = [
        {
            "request_start_time": 1.8e9 + start,
            "prompt_tokens": prompt,
            "output_tokens": output,
            "cached_tokens": cached,
            "time_to_first_token_ms": 1e3 * ttft,
            "inter_token_latency_ms": 1e3 * tpot,
            "time_per_output_token_ms": 1e3 * latency / output,
        }
        for start, ttft, tpot, latency, prompt, output, cached in one.rows()
    ]
    strategy = {"type_": "concurrent", "streams": one.clients} if one.clients else {"type_": "poisson"}
    return [{"benchmarks": [{"config": {"strategy": strategy}, "requests": {"successful": requests}}]}]


def summary(one):
    duration = float((one.start + one.latency).max() - one.start.min())
    return [
        {
            "request_rate": "inf" if one.clients else len(one.start) / np.ptp(one.start),
            "max_concurrency": one.clients,
            "duration": duration,
            "completed": len(one.start),
            "total_input_tokens": int(one.prompt.sum()),
            "total_output_tokens": int(one.output.sum()),
            "output_throughput": one.output.sum() / duration,
            "mean_ttft_ms": 1e3 * one.ttft.mean(),
            "p99_ttft_ms": 1e3 * np.percentile(one.ttft, 99),
            "mean_tpot_ms": 1e3 * one.tpot[one.output > 1].mean(),
        }
    ]


def _lists(one):
    gaps = [
        [tpot] * (output - 1) for tpot, output in zip(one.tpot.tolist(), one.output.tolist(), strict=True)
    ]
    lists = {"input_lens": one.prompt, "output_lens": one.output, "ttfts": one.ttft}
    return {key: column.tolist() for key, column in lists.items()} | {
        "itls": gaps,
        "errors": [""] * len(gaps),
    }


def vllm(one):
    return [summary(one)[0] | _lists(one) | {"start_times": (5000 + one.start).tolist()}]


def sglang(one):
    rate = {"request_rate": float("inf")} if one.clients else {}
    return [summary(one)[0] | _lists(one) | rate | {"server_info": None}]


def saved(path, documents):
    path.write_text("".join(json.dumps(document) + "\n" for document in documents))
    return path
