from typing import Annotated

import typer

from cachecliff.cli import _server_options as server
from cachecliff.cli._counts import count_option


def ttft(
    model: Annotated[str, server.MODEL],
    gpu: Annotated[str, server.GPU],
    prompt_tokens: Annotated[int, count_option("The length of the prompt.")],
    tp: Annotated[int, server.TP] = 1,
    dp: Annotated[int, server.DP] = 1,
    engine: Annotated[str, server.ENGINE] = "vllm",
    dtype: server.Dtype = None,
    kv_dtype: Annotated[str | None, server.KV_DTYPE] = None,
    cached_tokens: Annotated[int, count_option("How much of the prompt is cached.")] = 0,
    tier: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Where it is cached: hbm, ddr, lpddr, cxl or storage. Add your own figures like "
            "nvme,bandwidth=7GB/s,latency=1ms.",
        ),
    ] = None,
    calibration: server.Calibration = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show where the time goes, and how it was validated.")
    ] = False,
    json: server.Json = False,
) -> None:
    """Predict the time to first token, and the KV size, of one request on an idle server.

    \b
    cachecliff ttft --model llama-3.1-8b --gpu h100 --prompt-tokens 30000 --cached-tokens 28000 --tier ddr
    """
    from cachecliff.api.timing import predict_ttft
    from cachecliff.files import json_bytes
    from cachecliff.report.sizing.timing import first_token_in_words

    answer = predict_ttft(
        model,
        gpu,
        prompt_tokens,
        tp=tp,
        dp=dp,
        engine=engine,
        dtype=dtype,
        kv_dtype=kv_dtype,
        cached_tokens=cached_tokens,
        tier=tier,
        calibration=calibration,
    )
    print(json_bytes(answer).decode() if json else first_token_in_words(answer, verbose), end="")
