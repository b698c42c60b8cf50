# Needs the plans in the config, and their logs.
# Makes a search for each family of fleets, then each plan with its figure, and the claims.

from cachecliff.studies.plans.config import families

PLANS = config["tiers"]["plans"]
FAMILIES = {name: families(entry["with"]) for name, entry in PLANS.items()}


wildcard_constraints:
    plan="[^/]+",


rule search_family:
    input:
        lambda w: shards(PLANS[w.plan], PLANS[w.plan]["read"] | {"lengths_only": True}),
        files=lambda w: described_files(PLANS[w.plan]["with"]),
        logs=lambda w: log_files(PLANS[w.plan], source, RUN),
    output:
        family=result("plans/{plan}/families/{family}.json"),
    log:
        log_file("plans/{plan}/{family}"),
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "plans:search_family",
            mark="tolerance",
            name=lambda w: w.plan,
            keys=lambda w: FAMILIES[w.plan][w.family],
            read=lambda w: PLANS[w.plan]["read"],
        ),
        files=named_files,
    shell:
        STEP


rule decide_plan:
    input:
        lambda w: shards(PLANS[w.plan], PLANS[w.plan]["read"] | {"lengths_only": True}),
        files=lambda w: described_files(PLANS[w.plan]["with"]),
        logs=lambda w: log_files(PLANS[w.plan], source, RUN),
        families=lambda w: expand(rules.search_family.output, plan=w.plan, family=FAMILIES[w.plan]),
    output:
        plan=result("plans/{plan}/plan.json"),
        figure=figure("plans/{plan}/cost"),
    log:
        log_file("plans/{plan}/decide"),
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "plans:decide",
            mark="tolerance",
            name=lambda w: w.plan,
            entry=lambda w: {key: value for key, value in PLANS[w.plan].items() if key != "logs"},
        ),
        files=named_files,
    shell:
        STEP


rule plans_summary:
    input:
        plans=expand(rules.decide_plan.output.plan, plan=PLANS),
        pins=[resource(config["sources"])] if any("source" in entry for entry in PLANS.values()) else [],
    output:
        summary=result("plans/summary.json"),
    log:
        log_file("plans/summary"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("plans:summarise"),
        files=named_files,
    shell:
        STEP


SUMMARIES += rules.plans_summary.output
RESULTS += [*expand(rules.decide_plan.output, plan=PLANS), *rules.plans_summary.output]
for name in PLANS:
    RESULTS += expand(rules.search_family.output, plan=name, family=FAMILIES[name])
