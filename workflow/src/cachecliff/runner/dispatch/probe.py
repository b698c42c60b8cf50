"""The L2 probe as a job's instrument."""

from importlib.util import find_spec
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.probe.kinds import EXPERIMENTS, parse_protocol
from cachecliff.probe.protocol import Protocol
from cachecliff.records import Json
from cachecliff.runner.dispatch.job import MEASUREMENT, PROTOCOL, Instrument, Job, Taken

_CUDA_MODULES = ("cuda", "cuda.bindings", "pynvml")


def _require_ready(job: Job, wanted: Json, in_job_environment: bool) -> None:
    protocol = parse_protocol(wanted)
    if protocol.device != "cuda" or not in_job_environment:
        return
    if not all(map(find_spec, _CUDA_MODULES)):
        raise InputError("the CUDA probe needs the cuda extra. In a clone, run: pip install '.[cuda]'")
    # Set-up lines may bring the driver and the profiler into reach, so then only the job can tell.
    if job.executor == "local" and not job.setup:
        _require_gpu(protocol)


def _require_gpu(protocol: Protocol) -> None:
    from cachecliff.probe.cuda.driver import find_card

    try:
        card = find_card()
    except InputError as error:
        raise InputError(
            f"this machine has no usable NVIDIA GPU ({error.__cause__}). Run the study on one that has, "
            "send the job to a cluster with `--profile slurm`, or set `seal_only: true`."
        ) from None
    protocol.require_device(card.name, card.l2_bytes)
    if lacking := EXPERIMENTS[protocol.kind].lacks():
        raise InputError(f"the {protocol.kind} experiment needs {lacking}.")


def _measure(folder: Path, seal: Path | None, seal_sha256: str | None) -> None:
    """As `python -m cachecliff.probe` does, which checks the seal."""
    from cachecliff.probe.command import probe_command

    probe_command(None, seal, seal_sha256, None if seal else folder / PROTOCOL, folder / MEASUREMENT)


def _read(path: Path) -> Taken:
    from cachecliff.probe.measurement import read_measurement

    found = read_measurement(path)
    return Taken(found.protocol.to_json(), found.seal, found.evidence)


PROBE = Instrument("probe", lambda wanted: parse_protocol(wanted).device, _require_ready, _measure, _read)
