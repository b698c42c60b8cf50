# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The element-wise kernels that a serving engine fuses. Triton reads annotations as its own types."""

import triton
import triton.language as tl


@triton.jit
def add_norm(x, residual, out, width, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * width + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < width
    total = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(residual + at, total, inside)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / width + 1e-6), inside)


@triton.jit
def gate(x, out, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    opening = tl.load(x + row * 2 * width + column, inside).to(tl.float32)
    up = tl.load(x + row * 2 * width + width + column, inside).to(tl.float32)
    tl.store(out + row * width + column, opening * tl.sigmoid(opening) * up, inside)


@triton.jit
def rotate(qkv, stride, heads, first, HALF: tl.constexpr, HEADS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    head, lane = tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    at, inside = qkv + row * stride + head * 2 * HALF + lane, (head < heads) & (lane < HALF)
    angle = (row + first).to(tl.float32) * tl.exp(lane.to(tl.float32) * (-13.0 / HALF))
    cos, sin = tl.cos(angle), tl.sin(angle)
    a, b = tl.load(at, inside).to(tl.float32), tl.load(at + HALF, inside).to(tl.float32)
    tl.store(at, a * cos - b * sin, inside)
    tl.store(at + HALF, a * sin + b * cos, inside)
