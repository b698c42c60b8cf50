"""A rehearsal of the step-time run with no GPU. It needs PyTorch (a CPU build will do) and Triton, so pytest skips it.

    PYTHONPATH=workflow/src python tests/probe/step_times_on_cpu.py

It runs every case of two tiny models on the CPU, with CUDA's streams, events and graphs stood in for. Each
attention call is also put to the real operator's shape rules, and each Triton launch is compiled for Ada and
Hopper. It shows nothing about speed, graph capture or which kernels a real card accepts.
"""

import sys
from functools import cache
from unittest.mock import MagicMock

import torch
import triton
from triton.backends.compiler import GPUTarget

sys.modules["cachecliff.probe.cuda.campaign"] = MagicMock()
from cachecliff.probe.cuda import fused, model  # noqa: E402
from cachecliff.probe.cuda import passes as run  # noqa: E402
from cachecliff.probe.experiments.step_times import MODELS, ModelShape, cases  # noqa: E402
from cachecliff.probe.kinds import parse_protocol  # noqa: E402


@cache
def compiles(kernel, types, constants):
    signature = dict(zip(kernel.arg_names, types, strict=True))
    for capability in (89, 90):
        source = triton.compiler.ASTSource(kernel, signature, dict(constants))
        assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


class Launcher:
    def __init__(self, kernel, output):
        self.kernel, self.output = kernel, output

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, **_):
        named = list(zip(self.kernel.arg_names, arguments, strict=True))
        types = (
            "constexpr" if name.isupper() else "*bf16" if torch.is_tensor(one) else "i32"
            for name, one in named
        )
        compiles(self.kernel, tuple(types), tuple((name, one) for name, one in named if name.isupper()))
        assert all(one.is_contiguous() for one in arguments if torch.is_tensor(one))
        arguments[self.output].normal_()


def plain(real):
    def kernel(q, k, v, causal):
        out, log_sum = real(*(part.to("meta") for part in (q, k, v)), causal)
        k, v = (part.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
        scores = q.float() @ k.mT / q.shape[-1] ** 0.5
        if causal:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        return (scores.softmax(-1) @ v).to(out.dtype).view(out.shape), scores.logsumexp(-1).view(
            log_sum.shape
        )

    return kernel


empty, to = torch.empty, torch.Tensor.to
torch.empty = lambda *size, device=None, pin_memory=False, **more: empty(*size, **more)
torch.Tensor.to = lambda self, where, *more, **named: (
    self.clone() if where == "cuda" else to(self, where, *more, **named)
)
run.torch = MagicMock(wraps=torch, bfloat16=torch.bfloat16, uint8=torch.uint8, cuda=MagicMock())
run.torch.cuda.Event().elapsed_time.return_value = 100.0
for name, output in (("add_norm", 2), ("gate", 1), ("rotate", 0)):
    setattr(fused, name, Launcher(getattr(fused, name), output))
model.KERNELS.update({name: plain(real) for name, real in model.KERNELS.items()})
MODELS.update(
    dense=ModelShape(2, 192, 8, 2, 64, 320, 500), experts=ModelShape(2, 128, 4, 2, 128, 64, 500, 8, 2)
)

cases_wanted = {
    "models": ["dense", "experts"],
    "prefills": [[32, 0], [16, 64]],
    "decodes": [[1, 64], [8, 32]],
}
protocol = parse_protocol({"kind": "step-times", "time_limit_s": 3600, **cases_wanted})
with torch.inference_mode():
    rows = list(run.Timer(protocol).rows())
print(*(row for row in rows if row.error or row.relative_error), f"{len(rows)} rows", sep="\n")
assert not any(row.error for row in rows)
assert [row.case for row in rows if row.model] == list(cases(protocol))
