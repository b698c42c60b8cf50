"""`predict_ttft`."""

from dataclasses import replace
from pathlib import Path

from cachecliff.closed_form.request import FirstToken, first_token
from cachecliff.report.sizing.timing import stated
from cachecliff.serving.server import build_server
from cachecliff.units import count


def predict_ttft(
    model: str,
    gpu: str,
    prompt_tokens: int | str,
    *,
    tp: int = 1,
    dp: int = 1,
    engine: str = "vllm",
    dtype: str | None = None,
    kv_dtype: str | None = None,
    cached_tokens: int | str = 0,
    tier: str | None = None,
    calibration: Path | str | None = None,
) -> FirstToken:
    """Predict one request whose first `cached_tokens` are in `tier`. See `cachecliff ttft --help`."""
    prompt, cached = (count(n) if isinstance(n, str) else n for n in (prompt_tokens, cached_tokens))
    calibration = Path(calibration) if isinstance(calibration, str) else calibration
    server = build_server(model, gpu, tp, dtype, kv_dtype, calibration, engine=engine, dp=dp)
    answer = first_token(server, prompt, cached, tier)
    return replace(answer, validation=stated(answer.validation, server, prompt))
