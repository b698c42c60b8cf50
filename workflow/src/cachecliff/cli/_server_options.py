"""The options that name a model, its GPUs and its engine."""

from pathlib import Path
from typing import Annotated

import typer

MODEL = typer.Option(
    metavar="NAME|config.json", help="A preset such as llama-3.1-8b, or a Hugging Face config."
)
GPU = typer.Option(
    metavar="NAME", help="A preset such as a100, h100, h200 or l40s, or a YAML file of figures."
)
TP = typer.Option(metavar="N", help="GPUs that share the model. [default: 1]", show_default=False)
DP = typer.Option(
    metavar="N",
    help="Data-parallel ranks of --tp GPUs each, with the experts spread over all of them. [default: 1]",
    show_default=False,
)
ENGINE = typer.Option(
    metavar="vllm|sglang|ideal", help="Whose way of storing KV to count. [default: vllm]", show_default=False
)
KV_DTYPE = typer.Option(
    metavar="bf16|fp16|fp8",
    help="The KV cache's type. [default: the checkpoint's, or bf16]",
    show_default=False,
)

Dtype = Annotated[
    str | None,
    typer.Option(
        metavar="TYPE",
        help="The weights' type: bf16, fp16, fp8, int8, nvfp4, mxfp4 or int4. [default: the checkpoint's]",
    ),
]
Calibration = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Your own constants, from `cachecliff calibrate`.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")]
