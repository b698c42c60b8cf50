"""Freeze what the model predicts for the probe's step-time experiment, so that a seal can hold the figures.

`python -m cachecliff.calibration.frozen FILE` writes them. A refit never does: the sealed ones must stay.
"""

import sys
from dataclasses import replace
from pathlib import Path

from cachecliff.calibration.points import decode_point, pass_point, predicted_s
from cachecliff.files import json_bytes, write_whole
from cachecliff.probe.experiments.step_times import StepRow, cases
from cachecliff.probe.kinds import parse_protocol
from cachecliff.records import document, encode
from cachecliff.serving.server import build_server

GPUS = ("h100", "h200")


def predicted_ms(case: StepRow, gpu: str) -> float:
    server = build_server(case.model or "", gpu, dtype="bf16")
    if case.kind == "decode":
        point = decode_point(server, "probe", "", case.batch or 0, case.context_tokens or 0, 0.0)
    else:
        point = pass_point(
            server, "", case.new_tokens or 0, case.cached_tokens or 0, case.kind == "load", 0.0
        )
    # The probe copies the cache in one piece, with no engine that has to start the load.
    constants = replace(server.constants, load_latency_s=0.0)
    return float(f"{1e3 * predicted_s([point], constants)[0]:.4g}")


def frozen_predictions() -> bytes:
    due = cases(parse_protocol({"kind": "step-times"}))
    gpus = {gpu: [encode(case) | {"ms": predicted_ms(case, gpu)} for case in due] for gpu in GPUS}
    return json_bytes(document("step-time-predictions", gpus=gpus))


if __name__ == "__main__":
    write_whole(Path(sys.argv[1]), frozen_predictions())
