"""The words of `ttft`, and of the error that applies to a predicted time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachecliff.models.architecture import Numbers
from cachecliff.report.servers import caveats_of
from cachecliff.report.terminal import blocks, columns, paragraphs
from cachecliff.serving.server import Server
from cachecliff.units import show_bytes, show_seconds

if TYPE_CHECKING:
    from cachecliff.api.timing import FirstToken

_OPERATORS = {
    "gemm_s": "GEMM",
    "attention_s": "attention",
    "communication_s": "all-reduce",
    "memory_s": "HBM traffic",
    "overhead_s": "overhead",
    "load_s": "loading",
}


@dataclass(frozen=True)
class Validation:
    """How far a predicted time can be trusted."""

    statement: str
    never_validated: tuple[str, ...]
    """What no measurement covers in this set-up."""
    caveats: tuple[str, ...]


def validation_of(
    server: Server, prompt_tokens: Numbers | None, untested: tuple[str, ...], notes: tuple[str, ...] = ()
) -> Validation:
    uncovered = f" No measurement covers {' or '.join(untested)}, so it is wider here." if untested else ""
    statement = (
        f"A range is that of servers as much slower and faster as real ones have turned out.{uncovered}"
    )
    return Validation(statement, untested, caveats_of(server, prompt_tokens) + notes)


def first_token_in_words(answer: "FirstToken", verbose: bool = False) -> str:
    cached = f"{answer.cached_tokens:,} cached tokens"
    against = f"against {show_seconds(answer.recompute_s)} to recompute"
    how = {
        "hbm": f"with {cached} in HBM, {against}",
        "load": f"loading {cached} from {answer.tier}, {against}",
        "recompute": f"recomputing, which is faster than loading from {answer.tier}"
        if answer.cached_tokens and answer.tier != "hbm"
        else "with nothing cached",
    }[answer.path]
    parts = [f"{_OPERATORS[key]} {show_seconds(s)}" for key, s in answer.breakdown.items() if s > 1e-9]
    kept = {"in HBM": answer.kv_hbm_bytes, "in a tier": answer.kv_tier_bytes}
    extra = " and ".join(
        f"{show_bytes(size)} {where}" for where, size in kept.items() if size != answer.kv_bytes
    )
    kv = f"{show_bytes(answer.kv_bytes)} at {answer.kv_dtype} ({answer.kv_bytes:,} bytes)"
    rows = [
        ["TTFT", f"{show_seconds(answer.ttft_s)} {how} [{answer.evidence}]"],
        ["Range", " to ".join(map(show_seconds, answer.range["ttft_s"]))],
        ["For", f"{answer.prompt_tokens:,} prompt tokens of {answer.server}"],
        ["Then", f"{show_seconds(answer.decode_step_s)} an output token"],
        ["KV cache", f"{kv}, which {answer.engine} keeps as {extra}" if extra else kv],
        ["Weights", f"{show_bytes(answer.weight_bytes)} at {answer.dtype}"],
    ]
    validation = answer.validation
    if not verbose:
        last = f"{validation.statement} Add -v for more."
        return blocks(columns(rows), paragraphs([*validation.caveats, last]))
    rows.insert(1, ["Of which", ", ".join(parts)])
    if answer.front_end_s > 0:
        rows.insert(
            2,
            [
                "Besides",
                f"{show_seconds(answer.front_end_s)} for HTTP and tokenising, if a client sends text",
            ],
        )
    return blocks(columns(rows), paragraphs([*validation.caveats, validation.statement]))
