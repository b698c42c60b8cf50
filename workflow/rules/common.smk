# Needs the config. Makes the names that every rule uses.

import json
import shlex
import sys
from pathlib import Path

from cachecliff import CachecliffError
from cachecliff.receipts import ledger
from cachecliff.receipts.layout import StudyRun
from cachecliff.runner import hooks
from cachecliff.runner import launch
from cachecliff.studies.config import load_config
from cachecliff.runner.home import HOME, PACKAGE, code_digest, find_file

try:
    config = load_config(Path(), config)
    RUN = StudyRun(Path(), config["name"])
    DECISIONS = ledger.decisions(ledger.read(RUN))
except CachecliffError as error:
    raise WorkflowError(str(error)) from None
if workflow.is_main_process:
    hooks.on_parse(RUN, dry_run=workflow.output_settings.dryrun)

ANALYSIS_ENV = str(HOME / "envs" / "analysis.yaml")
GPU_ENV = str(HOME / "envs" / "gpu.yaml")
USE_CONDA = "CONDA" in {method.name for method in workflow.deployment_settings.deployment_method}
PYTHON = "python" if USE_CONDA else sys.executable
LAUNCHER = shlex.join(
    [PYTHON, "-P", "-X", "utf8", str(HOME / "workflow" / "scripts" / "step.py"), str(PACKAGE.parent)]
)
# The call goes in on standard input, where a list of thousands of files fits.
STEP = "printf '%s\\n' {params.call:q} {params.files:q} | LAUNCHER > {log:q} 2>&1".replace(
    "LAUNCHER", LAUNCHER.replace("{", "{{").replace("}", "}}")
)

# Each part adds every file that it makes to RESULTS, and its findings and claims to SUMMARIES.
RESULTS = []
SUMMARIES = []
# A part that measures adds each subject's job settings and protocol, to be checked before any job starts.
MEASUREMENTS = {}


onstart:
    hooks.on_start(
        RUN,
        config.get("cluster", {}),
        MEASUREMENTS,
        workflow.executor_plugin.name,
        workflow.rules,
        USE_CONDA,
    )


onsuccess:
    hooks.on_success(RUN)


onerror:
    hooks.on_error(RUN)


def result(name):
    """Where a rule writes `results/<run>/<name>`. The last rule copies it there."""
    return str(RUN.staged.results / name)


def caption(kind):
    own = HOME / "workflow" / "report" / f"{kind}.rst"
    return str(own if own.exists() else own.with_stem("figure"))


def figure(name):
    """A figure as SVG and PNG, and its data as CSV."""
    svg, png, csv = (result(f"{name}.{suffix}") for suffix in ("svg", "png", "csv"))
    part, *_, kind = name.split("/")
    kind = kind.rpartition("-")[2] if "/scenarios/" in name else kind
    return [report(svg, caption=caption(kind), category=part.capitalize()), png, csv]


def checks(part):
    """Whether this part of the study checks its publication."""
    return part in config["publications"]


def on_slurm():
    """For use in a rule's functions. While the Snakefile is read, Snakemake does not yet know its executor."""
    return workflow.executor_plugin is not None and workflow.executor_plugin.name == "slurm"


def log_file(name):
    return str(RUN.logs / f"{name}.log")


def resource(name):
    """A file that the config names, in the study's folder or else shipped with cachecliff."""
    try:
        return str(find_file(name))
    except CachecliffError as error:
        launch.stop_planning(error)


def call(function, mark="exact", record=True, **parameters):
    """The library function that a rule calls. The mark or a parameter may be a function of the wildcards.

    The library's digest is part of the call, so changed code reruns the rule.
    """

    def spec(wildcards):
        def value(given):
            return given(wildcards) if callable(given) else given

        values = {key: value(given) for key, given in parameters.items()}
        step = dict(function=function, parameters=values, mark=value(mark), record=record)
        stale = dict(stale=True) if hooks.looks_stale(function, wildcards) else {}
        return json.dumps(step | stale | dict(run=RUN.name, code=code_digest()))

    return spec


def named_files(wildcards, input, output):
    """A rule's named inputs and outputs become the function's keyword arguments."""
    return json.dumps({"inputs": dict(input.items()), "outputs": dict(output.items())})
