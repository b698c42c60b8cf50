# Needs published times, the talk's figures and the scenarios in the config.
# Makes the calibration, its checks against real servers, a sizing for each scenario, their figures and the claims.

SCENARIOS = config["tiers"]["scenarios"]
TIER_FIGURES = ["ttft-error", "load-error", "ladders", "gains", "slide-11", "slide-12", "slide-13"] + [
    f"scenarios/{name}-{kind}" for name in SCENARIOS for kind in ("reuse", "map")
]


rule validate_tiers:
    input:
        measurements=resource(config["tiers"]["measurements"]),
        further_points=resource(config["tiers"]["further_points"]),
        folds=resource("resources/serving/left-out-fits.json"),
        platform=resource("resources/scenarios/talk.yaml"),
        slides=resource("resources/reported/tiers.yaml"),
    output:
        calibration=result("tiers/calibration.json"),
        validation=result("tiers/validation.json"),
    log:
        log_file("tiers/validate"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("tiers:validate", mark="tolerance"),
        files=named_files,
    shell:
        STEP


rule check_servers:
    input:
        closed_loops=resource("resources/serving/closed-loop.csv"),
        predictions=resource("resources/serving/left-out-predictions.csv"),
        folds=rules.validate_tiers.input.folds,
        split=resource("resources/serving/disaggregated.csv"),
        stages=resource("resources/serving/left-out-stages.csv"),
    output:
        servers=result("tiers/servers.json"),
    log:
        log_file("tiers/servers"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("tiers:check_servers", mark="tolerance"),
        files=named_files,
    shell:
        STEP


rule size_scenario:
    input:
        lambda w: shards(SCENARIOS[w.scenario], SCENARIOS[w.scenario]["read"]),
        unpack(lambda w: logs_if_named(SCENARIOS[w.scenario])),
        files=lambda w: scenario_files(SCENARIOS[w.scenario], resource),
        calibration=rules.validate_tiers.output.calibration,
    output:
        sizing=result("tiers/scenarios/{scenario}.json"),
    log:
        log_file("tiers/size/{scenario}"),
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "tiers:size_scenario",
            name=lambda w: w.scenario,
            has_file=lambda w: "file" in SCENARIOS[w.scenario],
            keys=lambda w: SCENARIOS[w.scenario]["with"],
            read=lambda w: SCENARIOS[w.scenario]["read"],
            source=lambda w: SCENARIOS[w.scenario].get("source"),
        ),
        files=named_files,
    shell:
        STEP


rule draw_tiers:
    input:
        validation=rules.validate_tiers.output.validation,
        servers=rules.check_servers.output.servers,
        sizings=expand(rules.size_scenario.output, scenario=SCENARIOS),
    output:
        figures=[file for name in TIER_FIGURES for file in figure(f"tiers/{name}")],
    log:
        log_file("tiers/draw"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("tiers_drawing:draw"),
        files=named_files,
    shell:
        STEP


rule tiers_summary:
    input:
        validation=rules.validate_tiers.output.validation,
        servers=rules.check_servers.output.servers,
        sizings=rules.draw_tiers.input.sizings,
        pins=[resource(config["sources"])] if any("source" in entry for entry in SCENARIOS.values()) else [],
    output:
        summary=result("tiers/summary.json"),
    log:
        log_file("tiers/summary"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("tiers_claims:summarise"),
        files=named_files,
    shell:
        STEP


SUMMARIES += rules.tiers_summary.output
RESULTS += [
    *rules.validate_tiers.output,
    *rules.check_servers.output,
    *rules.draw_tiers.input.sizings,
    *rules.draw_tiers.output,
    *rules.tiers_summary.output,
]
