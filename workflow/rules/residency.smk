# Needs the anchors, the reported figures and the campaigns in the config.
# Makes, for each test: fit → prediction → seal → held-out measurement → verdict. Then the post hoc analysis and the claims.
# Seals and measurements live in the ledger. These rules only copy them, so Snakemake cannot rewrite one.

from cachecliff.cliff.anchors import ANCHORS
from cachecliff.cliff.verdict import set_aside
from cachecliff.receipts import store
from cachecliff.studies.residency.design import Plan
from cachecliff.studies.residency.folders import collect

PLAN = Plan(config["residency"], config.get("cluster"))
try:
    PLAN.collected, FAILURES = collect(RUN, PLAN.config.measured, PLAN.tests)
    SET_ASIDE = set_aside(ledger.read(RUN), PLAN.attempted, lambda digest: store.get_json(RUN, digest))
except CachecliffError as error:
    launch.stop_planning(RUN, error)
TIMESTAMP_URL = config.get("receipts", {}).get("timestamp_url")
MEASUREMENTS |= {subject: (PLAN.job(name), PLAN.protocol(name)) for subject, name in PLAN.live.items()}


wildcard_constraints:
    test=r"[\w.-]+",
    campaign=r"[\w.-]+",
    training=r"[\w.+-]+",


rule measure_training:
    input:
        imported=lambda w: [resource(name) for name in PLAN.imported(w.campaign)],
    output:
        measurement=result("residency/training/{campaign}.json"),
    log:
        log_file("measure/{campaign}"),
    localrule: True
    conda:
        lambda w: GPU_ENV if PLAN.needs_gpu(w.campaign) else ANALYSIS_ENV
    threads: lambda w: workflow.cores if PLAN.needs_quiet(w.campaign, on_slurm()) else 1
    params:
        call=call(
            "campaigns:measure_training",
            mark="machine",
            campaign=lambda w: w.campaign,
            protocol=lambda w: PLAN.protocol(w.campaign),
            job=lambda w: PLAN.job(w.campaign),
        ),
        files=named_files,
        decisions=DECISIONS,
    shell:
        STEP


rule fit:
    input:
        anchors=lambda w: [resource(PLAN.config.anchors)] if ANCHORS in w.training.split("+") else [],
        measurements=lambda w: expand(rules.measure_training.output, campaign=PLAN.measured(w.training)),
    output:
        fit=result("residency/fits/{training}.json"),
    log:
        log_file("fit/{training}"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("training:fit_training", mark="tolerance"),
        files=named_files,
    shell:
        STEP


rule predict:
    input:
        fit=lambda w: rules.fit.output.fit.format(training=PLAN.training(w.test)),
        published_laws=resource("resources/reported/laws.yaml"),
        frozen_steps=lambda w: [resource(name) for name in PLAN.frozen_steps([w.test])],
    output:
        prediction=result("residency/tests/{test}/prediction.json"),
    log:
        log_file("predict/{test}"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=lambda w: call("prediction:predict", **PLAN.design(w.test))(w),
        files=named_files,
    shell:
        STEP


rule seal:
    input:
        prediction=rules.predict.output.prediction,
    output:
        seal=result("residency/tests/{test}/seal.json"),
    log:
        log_file("seal/{test}"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("prereg:seal_prediction", timestamp_url=TIMESTAMP_URL, failures=FAILURES),
        files=named_files,
        decisions=DECISIONS,
    shell:
        STEP


if PLAN.sealed_ahead:

    ruleorder: predict_ahead > predict
    ruleorder: seal_ahead > seal

    rule predict_ahead:
        input:
            fit=rules.fit.output.fit.format(training=ANCHORS),
            published_laws=rules.predict.input.published_laws,
            frozen_steps=[resource(name) for name in PLAN.frozen_steps(PLAN.sealed_ahead)],
        output:
            predictions=expand(rules.predict.output, test=PLAN.sealed_ahead),
        log:
            log_file("predict-ahead"),
        localrule: True
        conda:
            ANALYSIS_ENV
        params:
            call=call("prediction:predict_each", tests=[PLAN.design(test) for test in PLAN.sealed_ahead]),
            files=named_files,
        shell:
            STEP

    rule seal_ahead:
        input:
            predictions=rules.predict_ahead.output.predictions,
        output:
            seals=expand(rules.seal.output, test=PLAN.sealed_ahead),
        log:
            log_file("seal-ahead"),
        localrule: True
        conda:
            ANALYSIS_ENV
        params:
            call=call("prereg:seal_each", timestamp_url=TIMESTAMP_URL, failures=FAILURES),
            files=named_files,
            decisions=DECISIONS,
        shell:
            STEP


MEASUREMENT = result("residency/tests/{test}/measurement.json")


rule measure_held_out:
    input:
        lambda w: expand(MEASUREMENT, test=PLAN.sharing_before(w.test)),
        seal=rules.seal.output.seal,
        imported=lambda w: [resource(name) for name in PLAN.files_of(w.test)],
        reported=lambda w: [resource(name) for name in PLAN.reported(PLAN.held_out(w.test))],
    output:
        measurement=MEASUREMENT,
    log:
        log_file("measure/{test}"),
    localrule: True
    conda:
        lambda w: GPU_ENV if PLAN.needs_gpu(PLAN.held_out(w.test)) else ANALYSIS_ENV
    threads: lambda w: workflow.cores if PLAN.needs_quiet(PLAN.held_out(w.test), on_slurm()) else 1
    params:
        call=call(
            "campaigns:measure_held_out",
            mark=lambda w: "exact" if PLAN.reported(PLAN.held_out(w.test)) else "machine",
            test=lambda w: w.test,
            job=lambda w: PLAN.job(PLAN.held_out(w.test)),
            go_on=lambda w: bool(PLAN.asked_of(PLAN.held_out(w.test))) and not config["strict"],
        ),
        files=named_files,
        decisions=DECISIONS,
    shell:
        STEP


rule verdict:
    input:
        seal=rules.seal.output.seal,
        measurement=rules.measure_held_out.output.measurement,
    output:
        verdict=result("residency/tests/{test}/verdict.json"),
    log:
        log_file("verdict/{test}"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("prereg:give_verdict"),
        files=named_files,
    shell:
        STEP


rule post_hoc:
    input:
        fit=rules.fit.output.fit.format(training=ANCHORS),
        seal=rules.seal.output.seal.format(test=PLAN.config.replay),
        measurement=rules.measure_held_out.output.measurement.format(test=PLAN.config.replay),
        published_laws=rules.predict.input.published_laws,
    output:
        analysis=result("residency/replay.json"),
        mechanisms=result("residency/mechanisms.json"),
        fit_figure=figure("residency/anchor-fit"),
        laws_figure=figure("residency/half-survival"),
    log:
        log_file("post-hoc"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("residency:replay", mark="tolerance"),
        files=named_files,
    shell:
        STEP


rule draw_test:
    input:
        seal=rules.seal.output.seal,
        measurement=rules.measure_held_out.output.measurement,
        training=lambda w: expand(
            rules.measure_training.output, campaign=PLAN.measured(PLAN.training(w.test))
        ),
    output:
        curves_figure=figure("residency/tests/{test}/survival"),
        laws_figure=figure("residency/tests/{test}/half-survival"),
    log:
        log_file("draw/{test}"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("residency:draw_test"),
        files=named_files,
    shell:
        STEP


rule draw_experiment:
    input:
        seal=rules.seal.output.seal,
        measurement=rules.measure_held_out.output.measurement,
    output:
        result_figure=figure("residency/tests/{test}/result"),
    log:
        log_file("draw/{test}"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("residency:draw_experiment"),
        files=named_files,
    shell:
        STEP


rule residency_summary:
    input:
        published=resource("resources/reported/residency.yaml"),
        fit=rules.post_hoc.input.fit,
        analysis=rules.post_hoc.output.analysis,
        seals=expand(rules.seal.output, test=PLAN.tests),
        verdicts=expand(rules.verdict.output, test=PLAN.attempted),
        mechanisms=rules.post_hoc.output.mechanisms,
        measurements=expand(
            MEASUREMENT, test=[*PLAN.probed(with_curves=True), *PLAN.probed(with_curves=False)]
        ),
        set_aside=[str(store.path_of(RUN, digest)) for digest in SET_ASIDE],
    output:
        summary=result("residency/summary.json"),
    log:
        log_file("residency-summary"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "residency_claims:summarise",
            replay=PLAN.config.replay,
            set_aside_evidence=list(SET_ASIDE.values()),
            run_name=RUN.name,
        ),
        files=named_files,
    shell:
        STEP


SUMMARIES += rules.residency_summary.output
RESULTS += [
    *expand(rules.measure_training.output, campaign=PLAN.training_campaigns),
    *expand(rules.fit.output, training=PLAN.fits),
    *expand([*rules.predict.output, *rules.seal.output], test=PLAN.tests),
    *expand([*rules.measure_held_out.output, *rules.verdict.output], test=PLAN.attempted),
    *expand(rules.draw_test.output, test=PLAN.probed(with_curves=True)),
    *expand(rules.draw_experiment.output, test=PLAN.probed(with_curves=False)),
    *rules.post_hoc.output,
    *rules.residency_summary.output,
]
