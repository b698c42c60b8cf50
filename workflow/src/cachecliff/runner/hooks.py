"""What happens around Snakemake's jobs, under `cachecliff run` and under plain `snakemake` alike."""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from cachecliff.errors import CachecliffError, naming
from cachecliff.receipts import ledger
from cachecliff.receipts.layout import StudyRun
from cachecliff.records import Json
from cachecliff.runner.closing import closing_summary
from cachecliff.runner.dispatch import checks, slurm
from cachecliff.runner.dispatch.job import EXECUTOR_VARIABLE, Executor, Job
from cachecliff.runner.dispatch.status import still_running, wait_for_local_jobs
from cachecliff.runner.launch import folder_lock, require_writable, stop_planning
from cachecliff.runner.receipt import finish_swap, placed_list, stale_receipt
from cachecliff.runner.step import DRIVEN, read_record, stale_results

# The config's `cluster` keys, as the resources that Snakemake's Slurm plugin reads.
_RESOURCES = {"partition": "slurm_partition", "account": "slurm_account", "qos": "qos"}
Live = Mapping[str, tuple[Json, Json]]
"""The job settings and the protocol of each subject that takes a live measurement."""
_until_exit = ExitStack()
_locked_folders: list[StudyRun] = []
# In a dry run: each stale step's id, with the parts of its result's path.
_stale_steps: list[tuple[str, set[str]]] = []


def on_parse(run: StudyRun, dry_run: bool) -> None:
    if DRIVEN in os.environ:
        _locked_folders.append(run)
    elif not dry_run:
        # If the folder is busy, `on_start` refuses the run. Listing and reporting need no lock.
        with suppress(BlockingIOError):
            _until_exit.enter_context(folder_lock(run.root, wait=False))
            _locked_folders.append(run)
    if dry_run:
        stale = stale_results(run) if run.ledger.exists() else run.staged.results.rglob("*.json")
        for name in (path.relative_to(run.staged.results) for path in stale):
            _stale_steps.append((read_record(run, name.as_posix())[0].function, {*name.parts, name.stem}))
        for path in stale_receipt(run):
            _stale_steps.append(
                ("receipt:publish" if path == placed_list(run) else "receipt:write_receipt", set())
            )
    elif _locked_folders:
        finish_swap(run)
        # With its receipts deleted a run starts afresh: staged copies of seals would outlive their ledger.
        if run.staged.results.exists() and not run.ledger.exists():
            shutil.rmtree(run.staged.results)
        for path in [*stale_results(run), *stale_receipt(run)]:
            path.unlink()


def looks_stale(step_id: str, wildcards: Iterable[str]) -> bool:
    """A dry run deletes no stale result. It changes that job's parameters instead, so that Snakemake lists it."""
    return any(step_id == stale and parts.issuperset(wildcards) for stale, parts in _stale_steps)


def on_start(
    run: StudyRun, cluster: Json, live: Live, executor_name: str, rules: Iterable[Any], conda: bool
) -> None:
    """Called before the first job. Only now does Snakemake know its executor."""
    executor: Executor = "slurm" if executor_name == "slurm" else "local"
    os.environ[EXECUTOR_VARIABLE] = executor
    try:
        if not _locked_folders:
            raise CachecliffError("another run is using this folder. `cachecliff run` would wait for it.")
        require_writable(run)
        if executor == "slurm":
            # The plugin must submit its jobs where `rule_jobs` looks for them.
            for key in slurm.OTHER_CLUSTER:
                os.environ.pop(key, None)
            checks.require_cluster(run.root, Job(executor, **cluster, time_limit_min=1), "cpu")
            for rule in rules:
                for key, value in cluster.items():
                    if _RESOURCES[key] not in rule.resources:
                        rule.resources[_RESOURCES[key]] = value
            slurm.cancel_rule_jobs(run.root, wait=True)
        _check_measurements(run, live, conda)
        wait_for_local_jobs(run)
    except CachecliffError as error:
        stop_planning(error)
    run.ledger.mkdir(parents=True, exist_ok=True)


def _check_measurements(run: StudyRun, live: Live, conda: bool) -> None:
    """Find in the first seconds what would stop a measurement hours later. The dispatcher checks again."""
    last = {entry.subject: entry for entry in ledger.latest_news(ledger.read(run)).values()}
    for subject, (settings, wanted) in live.items():
        if subject not in last or last[subject].state == "retry":
            job = Job.from_config(settings)
            with naming(f"cannot measure {subject!r}"):
                checks.require_ready(run.root, job, wanted, in_job_environment=not conda)


def on_success(run: StudyRun) -> None:
    if DRIVEN not in os.environ and run.manifest.exists():
        print(closing_summary(run))


def on_error(run: StudyRun) -> None:
    if DRIVEN not in os.environ and (notice := still_running(run)):
        print(notice, file=sys.stderr)
