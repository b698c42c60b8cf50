from dataclasses import asdict
from typing import Annotated

from cachecliff.api.timing import predict_ttft
from cachecliff.cli._answers import Json, also_print, print_answer
from cachecliff.cli._flags import Flags
from cachecliff.closed_form.request import Prompt
from cachecliff.report.sizing.timing import first_token_in_words
from cachecliff.settings import Keys
from cachecliff.simulator.spec import Machine


def ttft(
    keys: Annotated[Keys, Flags(Machine, Prompt)],
    verbose: Annotated[bool, also_print("where the time goes")] = False,
    json: Json = False,
) -> None:
    """Predict the time to first token, and the KV size, of one request on an idle server.

    \b
    cachecliff ttft --model llama-3.1-8b --gpu h100 --prompt-tokens 30000 --cached-tokens 28000 --tier ddr
    """
    answer = predict_ttft(**{**dict.fromkeys(("model", "gpu", "prompt_tokens")), **keys})
    print_answer(asdict(answer) if json else first_token_in_words(answer, verbose))
