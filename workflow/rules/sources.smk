# Needs the pins in resources/sources.yaml. Makes `source(name)`: the checked files of a public trace.
# They are found while the jobs are planned, on the submitting machine, because compute nodes are often offline.

from functools import cache

from cachecliff.errors import unknown_name
from cachecliff.runner import sources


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
        launch.stop_planning(RUN, error)
