"""A transformer with random bf16 weights: cuBLAS GEMMs, fused element-wise kernels and a given attention."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear
from triton import cdiv, next_power_of_2

from cachecliff.probe.cuda import fused
from cachecliff.probe.experiments.step_times import ModelShape

Kernel = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]
"""Attention over (batch, heads, tokens, size), causal or not. It returns the output and the log-sum-exp."""
KERNELS: dict[str, Kernel] = {
    "cudnn": lambda q, k, v, causal: torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0.0, causal
    )[:2],
    "flash": lambda q, k, v, causal: torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)[
        :2
    ],
}


def normal(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.empty(*shape, device="cuda", dtype=torch.bfloat16).normal_(0, deviation)


def attend(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, cached: Tensor, decoding: bool) -> Tensor:
    """q, k and v are (tokens, heads, size), and `cached` is one layer's (2, batch, heads, tokens, size)."""
    if decoding:
        cached[0, :, :, -1], cached[1, :, :, -1] = k, v
        return kernel(q[:, :, None], cached[0], cached[1], False)[0]
    q, k, v = (part[None].transpose(1, 2) for part in (q, k, v))
    out, log_sum = kernel(q, k, v, True)
    if cached.numel():
        # Attention over the cached tokens and over the new ones, merged exactly.
        old, old_log_sum = kernel(q, cached[0], cached[1], False)
        out = torch.lerp(old, out, torch.sigmoid(log_sum - old_log_sum).reshape(*q.shape[:3], 1).to(q.dtype))
    return out[0].transpose(0, 1)


def attention_error(kernel: Kernel) -> float:
    """How far a prefill after cached tokens, with grouped heads, is from the plain formula."""
    q, k, v, cached = normal(256, 8, 64), normal(256, 2, 64), normal(256, 2, 64), normal(2, 1, 2, 256, 64)
    keys, values = (
        torch.cat([old[0], new.transpose(0, 1)], 1).float().repeat_interleave(4, 0)
        for old, new in zip(cached, (k, v), strict=True)
    )
    seen = torch.ones(256, 512, dtype=torch.bool, device=q.device).tril(256)
    scores = (q.transpose(0, 1).float() @ keys.mT / 8).masked_fill(~seen, -torch.inf)
    wanted = (scores.softmax(-1) @ values).transpose(0, 1)
    return float((attend(kernel, q, k, v, cached, False) - wanted).norm() / wanted.norm())


def _add_norm(x: Tensor, residual: Tensor) -> Tensor:
    out = torch.empty_like(x)
    fused.add_norm[(len(x),)](x, residual, out, x.shape[1], next_power_of_2(x.shape[1]), num_warps=8)
    return out


def _gate(x: Tensor) -> Tensor:
    out = x.new_empty(len(x), width := x.shape[1] // 2)
    fused.gate[(len(x), cdiv(width, 1024))](x, out, width, 1024)
    return out


class Model:
    def __init__(self, shape: ModelShape) -> None:
        self.shape, hidden = shape, shape.hidden
        each = (shape.experts,) if shape.experts else ()
        sizes = (
            ((shape.heads + 2 * shape.kv_heads) * shape.head_size, hidden),
            (hidden, shape.heads * shape.head_size),
            (*each, 2 * shape.feed_forward, hidden),
            (*each, hidden, shape.feed_forward),
            (shape.experts, hidden),
        )
        self._layers = [
            [normal(*size, deviation=size[-1] ** -0.5) for size in sizes] for _ in range(shape.layers)
        ]
        self._head = normal(shape.vocabulary, hidden, deviation=hidden**-0.5)

    def forward(self, x: Tensor, first: int, sampled: int, attention: Callable[..., Tensor]) -> Tensor:
        """`first` is the position of the first token, and the last `sampled` tokens get logits."""
        shape, residual = self.shape, torch.zeros_like(x)
        turned = shape.heads + shape.kv_heads
        for layer, (w_qkv, w_out, *feed_forward) in enumerate(self._layers):
            qkv = linear(_add_norm(x, residual), w_qkv)
            fused.rotate[(len(x),)](
                qkv, qkv.stride(0), turned, first, shape.head_size // 2, next_power_of_2(turned)
            )
            parts = qkv.view(len(x), -1, shape.head_size).split(
                [shape.heads, shape.kv_heads, shape.kv_heads], 1
            )
            x = linear(attention(layer, *parts).reshape(len(x), -1), w_out)
            x = self._feed_forward(_add_norm(x, residual), *feed_forward)
        return linear(_add_norm(x, residual)[-sampled:], self._head)

    def _feed_forward(self, x: Tensor, up: Tensor, down: Tensor, router: Tensor) -> Tensor:
        if not self.shape.experts:
            return linear(_gate(linear(x, up)), down)
        chosen = self.shape.experts_per_token
        shares, experts = linear(x, router).softmax(-1).topk(chosen)
        experts, order = experts.flatten().sort()
        ends = torch.searchsorted(
            experts, torch.arange(len(router), device=x.device), right=True, out_int32=True
        )
        inner = _gate(torch._grouped_mm(x[order // chosen], up.mT, ends))
        outputs = torch._grouped_mm(inner, down.mT, ends)
        outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(x), chosen, -1)
        return torch.bmm(shares[:, None], outputs)[:, 0]
