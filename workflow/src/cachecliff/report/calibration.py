"""The words of `calibrate`."""

from collections.abc import Sequence
from dataclasses import asdict

from cachecliff.calibration.records import Gain
from cachecliff.hardware.calibration import MOST_FACTOR, Calibration, Constants
from cachecliff.report.terminal import blocks, columns, paragraphs
from cachecliff.units import show_seconds
from cachecliff.wording import counted

MOST_HITS_NAMED = 10
_LEFT_OUT = {
    "run": "each left out in turn",
    "set-up": "each set-up left out in turn",
    "check": "given as --check",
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
    "decode_pool": "A server that only decodes, against one that also prefills",
    "storage_bytes_per_s": "The most that an engine reads from storage, for each GPU",
    "copy_stall": "The share of a copy to or from a tier that holds up the step",
    "tier_step": "What looking after a tier adds to every step",
    "request_overhead_s": "Each request, in the engine",
    "front_end_s": "Each request, in the front end",
    "front_end_token_s": "Each prompt token, in the front end",
    "load_latency_s": "Starting a load from a tier",
}
"""What each constant is the time of, or the speed of against its kernel's curve."""
_PLAIN_NUMBERS = ("overlap", "routing_spread", "dispatch_passes", "kernel_launch")


def constant_in_words(name: str, value: float) -> str:
    if name.endswith("bytes_per_s"):
        return f"{value / 1e9:g} GB/s" if value else "no limit"
    if name.endswith("_s"):
        return show_seconds(value) if value else "0"
    return f"{value:.2f}" if name in _PLAIN_NUMBERS else f"{value:.1%}"


def gains_in_words(fitted: Calibration, gains: Sequence[Gain]) -> str:
    if not gains:
        needed = "two runs under load" if fitted.runs else "two set-ups, two runs under load"
        return paragraphs([f"Nothing was left out to test the fit. That takes {needed}, or --check."])
    rows = [
        [
            "One request's time" if one.figure == "single" else f"Mean {one.figure}",
            f"{one.before:.1%}",
            f"{one.after:.1%}",
            f"{counted(one.count, 'time' if one.figure == 'single' else 'run')}, {_LEFT_OUT[one.left_out]}",
        ]
        for one in gains
    ]
    worse = sum(one.after for one in gains) > sum(one.before for one in gains)
    advice = (
        "\nThis fit predicts them no better than its starting constants. Give it more runs, or do not use it."
    )
    return columns([["Error on what was left out", "Before", "After", "On"], *rows]) + advice * worse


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


def calibration_in_words(
    fitted: Calibration, start: Constants, gains: Sequence[Gain], verbose: bool = False
) -> str:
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
    before, after = asdict(start), asdict(fitted.constants)
    rows = [
        [name, constant_in_words(name, before[name]), constant_in_words(name, after[name]), meaning]
        for name, meaning in CONSTANTS.items()
        if verbose or before[name] != after[name]
    ]
    table = columns([["Constant", "Start", "Fitted", "Of"], *rows])
    rest = "" if verbose else "The other constants keep their starting values. Add -v to list them."
    return blocks(
        gains_in_words(fitted, gains),
        paragraphs([*sentences, *calibration_warnings(fitted, start)]),
        table,
        rest,
    )
