"""What a step asks of one GPU, in the seconds that its kernels take when each runs alone."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cachecliff.hardware.kernels import Curves, KernelCurve
from cachecliff.models.architecture import Attention, Numbers, Weights
from cachecliff.serving.storage import copies_of

if TYPE_CHECKING:
    from cachecliff.serving.server import Server

HIDDEN_PASSES_PER_LAYER = 8  # Two norms, each reading and writing both the stream and the residual.
ACTIVATION_BYTES = 2
MID_MESSAGE_S = 1e-6
"""An all-reduce's side work is the geometric mean of this and its time on the link."""
KINDS = ("16bit", "widened", "fp8", "fp4")
"""The units that multiply a weight. A widened one is stored in fewer bits, and multiplied in 16."""

ByKind = tuple[float, ...] | NDArray[np.float64]


@dataclass(frozen=True)
class Work:
    """A fit stacks the work of many servers, so every field can be an array.

    Arithmetic and side work are for one token, and a read is of all the weights. The `near` fields are of the
    attention whose span is limited.
    """

    ranks: Numbers
    layers: Numbers
    expert_layers: Numbers
    latent_layers: Numbers
    quantised_layers: Numbers
    recurrent_layers: Numbers
    wide_norms: Numbers
    launches_s: Numbers
    """What the kernels of one step take however little they do."""
    dense_s: ByKind
    dense_read_s: ByKind
    dense_side_s: ByKind
    dense_overlap: Numbers
    experts_s: ByKind
    experts_read_s: ByKind
    experts_side_s: ByKind
    experts_overlap: Numbers
    active_share: Numbers
    activations_s: Numbers
    dispatch_s: Numbers
    """One pass over the copies of a token that go to its experts."""
    collectives: Numbers
    hops: Numbers
    link_s: Numbers
    link_side_s: Numbers
    """For the square root of the tokens."""
    state_s: Numbers
    scan_s: Numbers
    clip_tokens: Numbers
    fp8_cache: Numbers
    graph_tokens: Numbers
    """For a larger step the host launches the kernels one by one."""
    query_s: Numbers = 0.0
    decode_query_s: Numbers = 0.0
    pair_s: Numbers = 0.0
    near_pair_s: Numbers = 0.0
    decode_pair_s: Numbers = 0.0
    near_decode_pair_s: Numbers = 0.0
    context_read_s: Numbers = 0.0
    near_context_read_s: Numbers = 0.0
    overlap: Numbers = 1.0
    near_overlap: Numbers = 1.0
    synchronous: Numbers = 0.0
    """Whether the GPU waits while the host prepares each step."""

    @classmethod
    def stacked(cls, works: Sequence["Work"]) -> "Work":
        return cls(
            **{name: np.array([vars(work)[name] for work in works], np.float64) for name in vars(works[0])}
        )


def overlapped(one_s: Numbers, other_s: Numbers, exponent: Numbers) -> Numbers:
    """Their sum at an exponent of 1, and nearer to the larger of the two as it grows."""
    joined: Numbers = (one_s**exponent + other_s**exponent) ** (1 / exponent)
    return joined


def head_class(size: float) -> str:
    return "head-64" if size <= 96 else "head-128" if size < 192 else "head-256"


def _matrix_kernel(server: "Server", weights: Weights) -> tuple[str, str]:
    """Which of the `KINDS` these weights are, and the variant of the kernel that multiplies them."""
    units, precision = server.arithmetic(weights), server.model.precision
    kind = "widened" if units == "16bit" and weights.bits < 16 else units
    if weights.dtype == "mxfp4":
        on_marlin = server.moe_backend == "marlin" or not server.model.is_gpt_oss
        return kind, "mxfp4-fp8" if kind != "widened" else "widened" if on_marlin else "mxfp4"
    stored = weights.dtype == precision.dtype
    blocks = weights.part == "experts" or (precision.block if stored else server.model.experts)
    return kind, "fp8-block" if kind == "fp8" and blocks else kind


def _matrices(server: "Server", curves: Curves, name: str) -> tuple[dict[str, Any], float]:
    """The fields of the `dense` weights or of the `experts`, and their launches.

    An expert serves the tokens of every rank, so a GPU does as much for each of its own as with one rank.
    """
    model, gpu, routed = server.model, server.gpu, name == "experts"
    share, gpus = (model.active_expert_share, server.gpus) if routed else (1.0, server.tp)
    parts = ("experts",) if routed else ("attention", "mlp", "head")
    held = [weights for weights in server.weights if weights.part in parts]
    arithmetic_s, read_s, side_s = (dict.fromkeys(KINDS, 0.0) for _ in range(3))
    overlap = launches_s = 0.0
    for weights in held:
        kind, variant = _matrix_kernel(server, weights)
        curve = curves[f"{'experts' if routed else 'gemm'} {variant}"]
        read_s[kind] += weights.total_bytes / (gpus * gpu.memory_bytes_per_s * curve.read)
        overlap += curve.overlap * weights.total_bytes / sum(one.total_bytes for one in held)
        if weights.part == "head":  # Only a request's last token reaches the head.
            continue
        rate = server.tp * gpu.flop_per_s(server.arithmetic(weights)) * curve.compute
        arithmetic_s[kind] += 2 * weights.params * share / rate
        own = weights.params / sum(one.params for one in held if one.part == weights.part)
        if model.experts and routed:
            launches_s += own * model.experts.layers * curve.launch_s
            elements = own * model.experts.layers * model.experts.active * model.experts.input_size
        else:
            # A layer's attention and its feed-forward each have one matrix into their width, and one out of it.
            launches_s += own * 2 * model.layers * curve.launch_s
            widths = weights.params / (3 * model.hidden_size * server.tp)
            elements = own * model.layers * model.hidden_size + widths
        side_s[kind] += ACTIVATION_BYTES * elements * curve.extra / gpu.memory_bytes_per_s
    fields = {
        f"{name}_s": tuple(arithmetic_s.values()),
        f"{name}_read_s": tuple(read_s.values()),
        f"{name}_side_s": tuple(side_s.values()),
        f"{name}_overlap": max(overlap, 1.0),
    }
    return fields, launches_s


def _collectives(server: "Server", curves: Curves) -> tuple[dict[str, float], float]:
    """Attention and each feed-forward end in an all-reduce. Ranks also send their tokens to the experts."""
    model, gpu = server.model, server.gpu
    spread, active = (model.experts.layers, model.experts.active) if model.experts else (0, 1)
    count = hops = link_s = side_s = launches_s = 0.0
    for layers, gpus, ranks in ((2 * model.layers - spread, server.tp, 1), (spread, server.gpus, server.dp)):
        if gpus > 1:
            curve = curves[f"all-reduce {2 if gpus == 2 else 4 if gpus <= 4 else 8}"]
            leaves_node = gpus > max(gpu.domain_gpus, 8)
            rate = gpu.network_bytes_per_s * gpu.domain_gpus if leaves_node else math.inf
            # A token goes to no more ranks than it has experts, once there are more than one node's.
            ring_bytes = (
                ACTIVATION_BYTES * model.hidden_size * min(ranks, max(active, 8)) * 2 * (gpus - 1) / gpus
            )
            each_s, calls = ring_bytes / min(rate, gpu.gpu_link_bytes_per_s), layers * min(ranks, 2)
            count, hops = count + calls, hops + calls * math.log2(gpus)
            link_s += layers * each_s / curve.read
            side_s += layers * curve.extra * math.sqrt(each_s * MID_MESSAGE_S)
            launches_s += calls * curve.launch_s * max(math.log2(gpus) / 3, 1)
    if model.wide_norms and server.tp > 1:
        launches_s += model.layers * curves["all-reduce 4"].launch_s
    return {"collectives": count, "hops": hops, "link_s": link_s, "link_side_s": side_s}, launches_s


def _attention_kernel(group: Attention) -> str:
    if group.kind == "indexer":
        return "indexer"
    if group.latent:
        return "latent" if group.kind == "full" else "sparse"
    return head_class(group.prefill_flop_per_pair / group.heads / 4)


def _attention(server: "Server", curves: Curves) -> tuple[dict[str, float], float]:
    """A step's sums know one limited span, the longest. A shorter one counts as its share of that."""
    groups, gpu, cache = server.model.attention, server.gpu, "fp8" if server.kv_dtype == "fp8" else "16bit"
    clip = max(group.span_tokens for group in groups)
    seconds = defaultdict[str, float](float)
    launches_s = 0.0
    for group in sorted(groups, key=lambda group: group.read_bytes_per_token(server.kv_dtype)):
        kernel = _attention_kernel(group)
        prefill, decode = (curves[f"{phase} {kernel} {cache}"] for phase in ("prefill", "decode"))
        near, share = ("near_", group.span_tokens / clip) if group.span_tokens else ("", 1.0)
        # Every GPU runs the whole indexer, so that all of them pick the same tokens.
        pairs = group.layers / group.tokens_per_entry / (1 if kernel == "indexer" else server.tp)
        prefill_s = pairs * group.prefill_flop_per_pair / gpu.flop_per_s_16bit
        entries = group.read_bytes_per_token(server.kv_dtype) * copies_of(group, server.tp) / server.tp
        read_s = entries / gpu.memory_bytes_per_s
        gathered_s = read_s / prefill.read if kernel in ("sparse", "indexer") else 0.0
        seconds[f"{near}pair_s"] += share * float(
            overlapped(prefill_s / prefill.compute, gathered_s, prefill.overlap)
        )
        decode_s = pairs * group.decode_flop_per_pair / gpu.flop_per_s_16bit
        seconds[f"{near}decode_pair_s"] += share * decode_s / decode.compute
        seconds[f"{near}context_read_s"] += share * read_s / decode.read
        seconds[f"{near}overlap"] = decode.overlap
        seconds["query_s"] += prefill_s * prefill.extra
        seconds["decode_query_s"] += read_s * decode.extra
        # An indexer, and a compressed cache beside a window, are part of a module that is counted once.
        launches_s += (group.kind not in ("indexer", "compressed")) * group.layers * decode.launch_s
    return {**seconds, "clip_tokens": clip}, launches_s


def work_of(server: "Server", curves: Curves) -> Work:
    model, tp, bandwidth = server.model, server.tp, server.gpu.memory_bytes_per_s
    experts, recurrent = model.experts, model.recurrent
    dense, dense_launches_s = _matrices(server, curves, "dense")
    routed, expert_launches_s = _matrices(server, curves, "experts")
    collectives, collective_launches_s = _collectives(server, curves)
    attention, attention_launches_s = _attention(server, curves)
    # Every GPU passes over the whole hidden state, but only its share of the feed-forward's.
    activations = HIDDEN_PASSES_PER_LAYER * model.layers * model.hidden_size + model.mlp_activations / tp
    copies = experts.layers * experts.active * experts.input_size if experts else 0
    scans, scan_flop = (recurrent.layers, recurrent.flop_per_token) if recurrent else (0, 0)
    state: KernelCurve = curves["state"]
    launches_s = dense_launches_s + expert_launches_s + collective_launches_s + attention_launches_s
    fields: dict[str, Any] = dense | routed | collectives | attention
    return Work(
        ranks=server.dp,
        graph_tokens=server.graph_tokens,
        layers=model.layers,
        expert_layers=experts.layers if experts else 0,
        latent_layers=sum(group.layers for group in model.attention if group.latent),
        quantised_layers=model.layers
        * any(server.arithmetic(w) != "16bit" for w in server.weights if w.part == "attention"),
        launches_s=launches_s + 2 * scans * state.launch_s,  # A convolution goes before each update.
        recurrent_layers=scans,
        wide_norms=model.wide_norms * model.layers,
        active_share=model.active_expert_share,
        activations_s=ACTIVATION_BYTES * activations / bandwidth,
        dispatch_s=ACTIVATION_BYTES * copies / bandwidth,
        state_s=server.state_bytes_per_gpu / bandwidth / state.read,
        scan_s=scans * scan_flop / (tp * server.gpu.flop_per_s_16bit * curves["scan"].compute),
        fp8_cache=float(server.kv_dtype == "fp8"),
        **fields,
    )
