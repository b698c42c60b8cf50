"""The words of `ttft` and `calibrate`, and of the error that applies to a predicted time."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from cachecliff.hardware.calibration import MOST_FACTOR, Calibration, Constants
from cachecliff.models.architecture import Numbers
from cachecliff.report.servers import caveats_of
from cachecliff.report.terminal import blocks, columns, paragraphs
from cachecliff.serving.server import Server
from cachecliff.units import show_bytes, show_seconds

if TYPE_CHECKING:
    from cachecliff.api.timing import FirstToken

MOST_HITS_NAMED = 10
_OPERATORS = {
    "gemm_s": "GEMM",
    "attention_s": "attention",
    "communication_s": "all-reduce",
    "memory_s": "HBM traffic",
    "overhead_s": "overhead",
    "load_s": "loading",
}
CONSTANTS = {
    "gemm_16bit": "Matrix products at 16 bits",
    "gemm_fp8": "Matrix products in FP8",
    "gemm_fp4": "Matrix products in FP4",
    "widened_gemm": "Products of weights that are widened first, against 16 bits",
    "expert_gemm": "Products of experts, against dense layers",
    "attention": "Attention",
    "weight_read": "Reading dense weights",
    "expert_read": "Reading experts",
    "widened_read": "Reading weights that are widened, against others",
    "fp4_read": "Reading FP4 weights, against others",
    "kv_read": "Reading the KV cache",
    "fp8_kv_read": "Reading FP8 KV, against 16 bits",
    "activation_traffic": "Moving activations",
    "all_reduce": "All-reduce",
    "transfer": "Loading from a tier",
    "overlap": "Overlap of arithmetic and reading, against the kernels'",
    "routing_spread": "Spread of tokens over experts (1 is even)",
    "dispatch_passes": "Passes over a token for each of its experts",
    "layer_s": "Each layer",
    "expert_layer_s": "Each layer with experts, extra",
    "latent_layer_s": "Each layer with latent attention, extra",
    "quantised_layer_s": "Each layer that quantises its inputs, extra",
    "launch_layer_s": "Launching a layer outside a CUDA graph",
    "sequence_s": "Each request of a step",
    "collective_s": "Each all-reduce",
    "hop_s": "Each all-reduce, for each doubling of the GPUs",
    "kernel_launch": "The time that a kernel takes however small it is",
    "recurrent_layer_s": "Each recurrent layer, extra",
    "wide_norm_s": "Each layer that norms its queries and keys over all heads, extra",
    "launch_expert_layer_s": "Launching a layer with experts outside a CUDA graph, extra",
    "host_step_s": "Each step that is scheduled synchronously",
    "host_sequence_s": "Each request of such a step",
    "request_overhead_s": "Each request, in the engine",
    "front_end_s": "Each request, in the front end",
    "front_end_token_s": "Each prompt token, in the front end",
    "load_latency_s": "Starting a load from a tier",
}
"""What each constant is the time of, or the speed of against its kernel's curve."""
_PLAIN_NUMBERS = ("overlap", "routing_spread", "dispatch_passes", "kernel_launch")


def constant_in_words(name: str, value: float) -> str:
    if name.endswith("_s"):
        return show_seconds(value) if value else "0"
    return f"{value:.2f}" if name in _PLAIN_NUMBERS else f"{value:.1%}"


def _single_requests(points: int, mean: float | None, worst: float | None) -> str:
    if mean is None:
        return "There is no held-out error for single requests, which takes recomputed ones from two set-ups."
    return (
        f"Validated error of one recomputed request's TTFT: {mean:.1%} on average and {worst or 0:.1%} at worst, "
        f"over {points} times, each with its set-up left out of the fit."
    )


def _checked(points: int, error: float | None) -> str:
    return (
        "" if error is None else f"On {points} further times that no fit used, the mean error is {error:.1%}."
    )


@dataclass(frozen=True)
class Validation:
    """How far a predicted time can be trusted."""

    statement: str
    never_validated: tuple[str, ...]
    """What no measurement covers in this set-up."""
    caveats: tuple[str, ...]


def validation_of(server: Server, prompt_tokens: Numbers | None, untested: tuple[str, ...]) -> Validation:
    uncovered = f" No measurement covers {' or '.join(untested)}, so it is wider here." if untested else ""
    statement = (
        f"A range is that of servers as much slower and faster as real ones have turned out.{uncovered}"
    )
    return Validation(statement, untested, caveats_of(server, prompt_tokens))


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


def calibration_warnings(fitted: Calibration, start: Constants) -> list[str]:
    hits, before = fitted.cache_hits, asdict(start)
    named = [f"Left out {place}: only a cache hit is that fast." for place in hits[:MOST_HITS_NAMED]]
    if len(hits) > MOST_HITS_NAMED:
        named.append(f"Left out {len(hits) - MOST_HITS_NAMED:,} more like these. --json lists them all.")
    return named + [
        f"{name} is as fast as the GPU allows. Check the GPU's name and that nothing was cached."
        for name, value in asdict(fitted.constants).items()
        if value == MOST_FACTOR != before[name]
    ]


def calibration_in_words(fitted: Calibration, start: Constants, verbose: bool = False) -> str:
    counts = {
        "recomputed request": fitted.points,
        "load{} from host memory": fitted.load_points,
        "decode step": fitted.decode_points,
        "run{} under load": fitted.runs,
    }
    kinds = [
        f"{n:,} {(noun if '{}' in noun else noun + '{}').format('s' * (n != 1))}"
        for noun, n in counts.items()
        if n
    ]
    sentences = [
        f"The fit misses your times by {fitted.fit_error:.1%} on average. It used {' and '.join(kinds)}."
    ]
    sentences += [
        f"With each {error.left_out} left out of the fit, the error under load is {error.ttft:.1%} in TTFT and "
        f"{error.tpot:.1%} in TPOT."
        for error in fitted.load_errors
    ]
    if fitted.runs and not fitted.load_errors:
        sentences.append("There is no held-out error under load, which takes two runs.")
    if fitted.points:
        sentences.append(_single_requests(fitted.points, fitted.held_out_error, fitted.worst_held_out_error))
    sentences.append(_checked(fitted.check_points, fitted.check_error))
    before, after = asdict(start), asdict(fitted.constants)
    rows = [
        [name, constant_in_words(name, before[name]), constant_in_words(name, after[name]), meaning]
        for name, meaning in CONSTANTS.items()
        if verbose or before[name] != after[name]
    ]
    table = columns([["Constant", "Start", "Fitted", "Of"], *rows])
    rest = "" if verbose else "The other constants keep their starting values. Add -v to list them."
    return blocks(paragraphs([*sentences, *calibration_warnings(fitted, start)]), table, rest)
