"""Speculative decoding: what a drafter costs, and how many of its drafts are accepted.

The costs are assumed, not fitted. A drafter that is part of the model counts as one more layer like the
model's own, which it runs once for each draft.
"""

import csv
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cachecliff.errors import InputError
from cachecliff.serving.step_time import SUMS, Floats, StepTime, step_time_of

if TYPE_CHECKING:
    from cachecliff.serving.server import Server

KINDS = ("mtp", "eagle", "dflash", "ngram")


@dataclass(frozen=True)
class Published:
    """The mean tokens of a step, with 1, 2 and more drafts."""

    model: str
    kind: str
    tokens_per_step: tuple[float, ...]


@cache
def published() -> dict[str, Published]:
    """By the drafter's name. A model's first drafter is its default."""
    lines = Path(__file__).with_name("acceptance.csv").read_text(encoding="utf-8").splitlines()
    rows = list(csv.reader(line for line in lines if not line.startswith("#")))[1:]
    return {name: Published(model, kind, tuple(map(float, rest))) for name, model, kind, *rest in rows}


@dataclass(frozen=True)
class Speculation:
    drafts: int
    tokens_per_step: float
    drafter: str
    """One of the `KINDS`, or the name of a whole model that drafts."""
    source: str | None = None
    """The published drafter whose `tokens_per_step` these are. None if the user gave them."""
    weight_bytes_per_gpu: float = 0.0
    kv_share: float = 0.0
    """The drafter's KV, as a share of the model's that attends to the whole context."""
    one_pass: StepTime | None = None

    @property
    def lookahead_tokens(self) -> int:
        return 0 if self.drafter == "ngram" else self.drafts + (self.drafter == "dflash")

    @property
    def slots(self) -> int:
        """What a whole model that drafts takes of a step's tokens, for each request."""
        return int(self.drafter not in KINDS)

    @property
    def acceptance(self) -> float:
        """The chance p that a draft is accepted if those before it are: 1 + p + … + pᴷ tokens a step."""
        low, high = 0.0, 1.0
        for _ in range(60):
            middle = (low + high) / 2
            short = sum(middle**power for power in range(1, self.drafts + 1)) < self.tokens_per_step - 1
            low, high = (middle, high) if short else (low, middle)
        return low

    def with_drafting(self, step: StepTime) -> StepTime:
        """The drafter's first pass is over all of a step's tokens. Each later one reads the decodes' contexts."""
        if (one := self.one_pass) is None:
            return step
        passes = np.array([self.drafts if "decode" in name else 1 for name in SUMS])
        return replace(
            step,
            by_tokens=lambda tokens: step.by_tokens(tokens) + one.by_tokens(tokens),
            per_sum=step.per_sum + passes * one.per_sum,
        )

    def later_passes_s(self, most_decodes: int) -> Floats:
        """The rest of those later passes, by the number of requests that decode."""
        if self.one_pass is None:
            return np.zeros(most_decodes + 1)
        return (self.drafts - 1) * self.one_pass.table(most_decodes) * (np.arange(most_decodes + 1) > 0)


def _rate(model: str, drafter: str | None, drafts: int) -> tuple[str, float]:
    known, plain = published(), model.lower().rpartition("/")[2]
    names = [
        name for name, one in known.items() if plain.startswith(one.model) and drafter in (None, one.kind)
    ]
    name = drafter if drafter in known else next(iter(names), None)
    if name is None or drafts > len(known[name].tokens_per_step):
        rates = [
            one.tokens_per_step[drafts - 1] for one in known.values() if drafts <= len(one.tokens_per_step)
        ]
        others = f" Published drafters give {min(rates):.1f} to {max(rates):.1f}." if rates else ""
        raise InputError(
            f"no acceptance is published for {drafts} drafts with {model}. Give --tokens-per-step A, which vLLM "
            f"logs as the mean acceptance length, or borrow one with --drafter: {', '.join(known)}.{others}"
        )
    return name, known[name].tokens_per_step[drafts - 1]


def speculation_of(
    server: "Server | None", drafts: int, tokens_per_step: float | None, drafter: str | None
) -> Speculation | None:
    """`drafter` is one of the `KINDS`, a published drafter, or a model. Without a server it costs nothing."""
    if not drafts:
        if drafter or tokens_per_step not in (None, 1):
            raise InputError("--tokens-per-step and --drafter need --draft-tokens K.")
        return None
    source, named = None, drafter.strip().lower() if drafter else None
    if tokens_per_step is None:
        source, tokens_per_step = _rate(server.model.name if server else "these step times", named, drafts)
    if not 1 <= tokens_per_step <= drafts + 1:
        raise InputError(
            f"with {drafts} drafts a step gives from 1 to {drafts + 1} tokens, not {tokens_per_step:g}. "
            "Change --tokens-per-step or --draft-tokens."
        )
    kind = published()[name].kind if (name := source or named) in published() else name or "mtp"
    plain = Speculation(drafts, tokens_per_step, kind, source)
    if server is None or kind == "ngram":
        return plain
    if kind not in KINDS:
        return _with_model(plain, server, drafter or kind)
    model, step = server.model, step_time_of(server)
    head_bytes = sum(one.total_bytes for one in server.weights if one.part == "head") / server.tp
    outer_bytes = (
        sum(one.total_bytes for one in server.weights if one.part in ("head", "embedding")) / server.tp
    )
    head_s = head_bytes / server.gpu.memory_bytes_per_s
    full_layers = sum(one.layers for one in model.attention if one.kind not in ("window", "indexer"))
    return replace(
        plain,
        weight_bytes_per_gpu=(server.weight_bytes_per_gpu - outer_bytes) / model.layers,
        kv_share=1 / (full_layers or model.layers),
        one_pass=StepTime(
            lambda tokens: step.by_tokens(tokens) / model.layers + head_s, step.per_sum / model.layers
        ),
    )


def _with_model(plain: Speculation, server: "Server", name: str) -> Speculation:
    from cachecliff.serving.server import build_server

    try:
        own = build_server(name, server.gpu, server.tp, calibration=server.calibration, engine=server.engine)
    except InputError as error:
        raise InputError(
            f"--drafter is {', '.join((*KINDS, *published()))} or a model, and {error}"
        ) from None
    return replace(
        plain,
        weight_bytes_per_gpu=own.weight_bytes_per_gpu,
        kv_share=own.storage.hbm_bytes_per_token / server.storage.hbm_bytes_per_token,
        one_pass=step_time_of(replace(own, variation=server.variation)),
    )
