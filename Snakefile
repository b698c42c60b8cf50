from snakemake.utils import min_version

min_version("9.27")


report: "workflow/report/workflow.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/sources.smk"
include: "workflow/rules/shards.smk"


if "residency" in config:

    include: "workflow/rules/residency.smk"


if "headroom" in config:

    include: "workflow/rules/headroom.smk"


if "tiers" in config and (checks("tiers") or config["tiers"]["scenarios"]):

    include: "workflow/rules/tiers.smk"


if "tiers" in config and checks("tiers"):

    include: "workflow/rules/simulation.smk"


if config.get("tiers", {}).get("plans"):

    include: "workflow/rules/plans.smk"


if config.get("servers"):

    include: "workflow/rules/servers.smk"


include: "workflow/rules/publish.smk"


# The staged files are targets too, so that a fresh clone recomputes `published` rather than trusting it.
rule all:
    default_target: True
    input:
        RESULTS,
        rules.publish.output,
