# Needs the answers of vLLM's scheduler, and the calibration and slides of the tiers part.
# Makes the simulator's agreement with vLLM, its comparison with the closed form, two figures and the claims.

CASES = Path(resource("resources/serving/vllm-scheduler/cases.json"))
# The check alone downloads nothing.
HAS_MOONCAKE = any(entry.get("source") == "mooncake" for entry in SCENARIOS.values())


rule check_simulation:
    input:
        references=[str(CASES), *sorted(str(path) for path in CASES.parent.iterdir() if path != CASES)],
        logs=lambda w: source("mooncake") if HAS_MOONCAKE else [],
        platform=resource("resources/scenarios/talk.yaml"),
        chat=resource("resources/scenarios/chat.yaml"),
        calibration=rules.validate_tiers.output.calibration,
        validation=rules.validate_tiers.output.validation,
    output:
        checks=result("simulation/checks.json"),
        figures=[*figure("simulation/agreement"), *figure("simulation/closed-form")],
        summary=result("simulation/summary.json"),
    log:
        log_file("simulation/check"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("simulation:check", mark="tolerance"),
        files=named_files,
    shell:
        STEP


SUMMARIES += [rules.check_simulation.output.summary]
RESULTS += rules.check_simulation.output
