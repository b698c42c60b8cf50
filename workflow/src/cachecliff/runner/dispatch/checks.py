"""The check before submission. It names what is missing while no attempt has been used up."""

import re
import shlex
import shutil
from pathlib import Path

from cachecliff.errors import InputError, unknown_name
from cachecliff.records import Json
from cachecliff.runner.dispatch import slurm
from cachecliff.runner.dispatch.job import Job, instrument_of

_TOOLS = ("sbatch", "srun", "squeue", "sinfo", "scancel", "scontrol")
# A node that is down or busy comes back. Only a request that no node can ever meet is refused.
_WAIT_FOR_IT = re.compile(r"Required node not available|nodes are busy|down, drained or reserved", re.I)


def require_ready(root: Path, job: Job, protocol: Json, in_job_environment: bool = True) -> None:
    """`in_job_environment` is false when the job will run under another Python than this one."""
    instrument = instrument_of(protocol)
    if job.executor == "slurm":
        require_cluster(root, job, instrument.device(protocol))
    instrument.require_ready(job, protocol, in_job_environment)


def require_tools() -> None:
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        raise InputError(
            f"Slurm's {', '.join(missing)} cannot be found on PATH. Run on the cluster's login node, "
            "or leave out `--profile slurm`."
        )


def require_cluster(root: Path, job: Job, device: str) -> None:
    require_tools()
    # Slurm expands % in a log's path, and Snakemake's plugin passes the path through a shell more than once.
    if odd := re.search(r"""[%$`'"\\\n\r]""", str(root.resolve())):
        raise InputError(
            f"the study's folder, {str(root.resolve())!r}, has {odd[0]!r} in its path, which Slurm's "
            "job scripts cannot carry. Move it."
        )
    gpu_types = _partitions()
    chosen = job.partition.split(",") if job.partition else []
    for partition in chosen:
        if partition not in gpu_types:
            raise unknown_name("partition", partition, gpu_types)
    # With no partition named, a site's own rule may route the job, so any partition's GPUs will do.
    offered = set().union(*(gpu_types[name] for name in chosen or gpu_types))
    if job.gpus_for(device) and job.gpu_type and job.gpu_type not in offered:
        if others := [name for name, types in gpu_types.items() if job.gpu_type in types]:
            raise InputError(
                f"partition {job.partition!r} has no GPU of type {job.gpu_type!r}. "
                f"These have: {', '.join(others)}. Set the campaign's `job.partition`."
            )
        raise unknown_name("GPU type", job.gpu_type, set().union(*gpu_types.values()))
    if job.partition and not job.qos:
        _require_time(job)
    request = [f"--{key}={value}" for key, value in slurm.options(job, device).items()]
    try:
        with slurm.submitting(job):
            slurm.ask("sbatch", "--test-only", *request, *_directives(job), "--wrap=true")
    except slurm.SlurmError as error:
        if not _WAIT_FOR_IT.search(str(error)):
            raise InputError(
                f"Slurm would refuse `{' '.join(request)}`: {error}. Check `cluster` and `job` in the config."
            ) from None


def _require_time(job: Job) -> None:
    """Slurm takes such a job and never starts it. A QOS may lift the limit, so then only Slurm can tell."""
    limits_min = []
    for limit in slurm.ask("sinfo", "--noheader", f"--partition={job.partition}", "--format=%l").split():
        if not (parts := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)):
            return
        days, hours, minutes = (int(part or 0) for part in parts.groups())
        limits_min.append((days * 24 + hours) * 60 + minutes)
    if limits_min and job.time_limit_min > max(limits_min):
        raise InputError(
            f"partition {job.partition!r} allows {max(limits_min)} min, and the job asks for "
            f"{job.time_limit_min}. Lower the campaign's `job.time_limit_min`, or choose another partition."
        )


def _directives(job: Job) -> list[str]:
    lines = [line.removeprefix("#SBATCH ") for line in job.setup if line.startswith("#SBATCH ")]
    try:
        words = [word for line in lines for word in shlex.split(line, comments=True)]
    except ValueError as error:
        raise InputError(f"setup: an #SBATCH line cannot be read: {error}.") from None
    # sbatch takes any unambiguous start of a long option.
    if moved := [word for word in words if re.match(r"-[JM]|--job-?\w*(=|$)|--clusters?(=|$)", word)]:
        raise InputError(
            f"setup: `#SBATCH {moved[0]}` is not allowed. A job is found again by its own name, on the cluster "
            "of this login node."
        )
    return words


def _partitions() -> dict[str, set[str]]:
    """Each partition's GPU types."""
    gpu_types: dict[str, set[str]] = {}
    for row in slurm.ask("sinfo", "--all", "--noheader", "--exact", "--format=%R|%G").splitlines():
        name, _, resources = row.partition("|")
        gpu_types.setdefault(name, set()).update(re.findall(r"gpu:([^:,(]+):", resources))
    return gpu_types
