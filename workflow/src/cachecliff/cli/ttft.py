from typing import Annotated

import typer

from cachecliff.api.timing import predict_ttft
from cachecliff.cli._counts import count_option
from cachecliff.cli._flags import Flags, Json
from cachecliff.files import json_bytes
from cachecliff.report.sizing.timing import first_token_in_words
from cachecliff.settings import Keys
from cachecliff.simulator.spec import Machine


def ttft(
    *,
    server: Annotated[Keys, Flags(Machine)],
    prompt_tokens: Annotated[int, count_option("The length of the prompt.")],
    cached_tokens: Annotated[int, count_option("How much of the prompt is cached.")] = 0,
    tier: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Where it is cached: hbm, ddr, lpddr, cxl or storage. Add your own figures like "
            "nvme,bandwidth=7GB/s,latency=1ms.",
        ),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also show where the time goes.")] = False,
    json: Json = False,
) -> None:
    """Predict the time to first token, and the KV size, of one request on an idle server.

    \b
    cachecliff ttft --model llama-3.1-8b --gpu h100 --prompt-tokens 30000 --cached-tokens 28000 --tier ddr
    """
    model, gpu = (keys := dict(server)).pop("model", None), keys.pop("gpu", None)
    answer = predict_ttft(model, gpu, prompt_tokens, cached_tokens=cached_tokens, tier=tier, **keys)
    print(json_bytes(answer).decode() if json else first_token_in_words(answer, verbose), end="")
