# Needs the pins in resources/sources.yaml. Makes `source(name)`: the checked files of a public trace.
# They are found while the jobs are planned, on the submitting machine, because compute nodes are often offline.
# Also makes `shards(entry, options)`: the jobs that convert a log of many files ahead of the steps that read it.

from functools import cache

from cachecliff.errors import unknown_name
from cachecliff.runner import sources
from cachecliff.studies.inputs import described_files, files_of_job, log_files, plan_shards, scenario_files


@cache
def source(name):
    """For use in an input function. The list is empty when the source cannot be had."""
    try:
        pins = sources.read_pins(find_file(config["sources"]))
        if name not in pins:
            raise unknown_name("source", name, pins)
        planning_only = workflow.dryrun or not workflow.is_main_process
        download = config["download"] and not planning_only
        mirrors = sources.mirror_folders(config["mirrors"])
        strict = config["strict"] and not planning_only
        return [str(path) for path in sources.supply(name, pins[name], mirrors, download, strict)]
    except CachecliffError as error:
        launch.stop_planning(error)


def shards(entry, options):
    """For use in an input function. `options` are those that the step gives to `read_logs`.

    A job on a cluster plans again, when the log may have grown. It takes the shards that it finds.
    """
    if "logs" not in entry or not workflow.is_main_process:
        return []
    jobs = plan_shards(RUN, log_files(entry, source, RUN), options)
    return expand(rules.convert_shard.output, job=jobs)


def logs_if_named(entry):
    """An empty `logs` means a log that could not be had, and a result that no other run's is compared with."""
    return {"logs": log_files(entry, source, RUN)} if entry.keys() & {"logs", "source"} else {}
