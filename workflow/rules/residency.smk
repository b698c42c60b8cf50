# Needs the anchors, the reported figures and the campaigns in the config.
# Makes, for each test: fit → prediction → seal → held-out measurement → verdict. Then the post hoc analysis and the claims.
# Seals and measurements live in the ledger. These rules only copy them, so Snakemake cannot rewrite one.

from cachecliff.cliff.anchors import ANCHORS
from cachecliff.cliff.verdict import set_aside
from cachecliff.receipts import store
from cachecliff.studies.residency.design import Design
from cachecliff.studies.residency.folders import collect

DESIGN = Design(config["residency"], config.get("cluster"))
try:
    DESIGN.collected, FAILURES = collect(RUN, DESIGN.config.measured, DESIGN.tests)
    SET_ASIDE = set_aside(ledger.read(RUN), DESIGN.attempted, lambda digest: store.get_json(RUN, digest))
except CachecliffError as error:
    launch.stop_planning(error)
TIMESTAMP_URL = config.get("receipts", {}).get("timestamp_url")
MEASUREMENTS |= {subject: (DESIGN.job(name), DESIGN.protocol(name)) for subject, name in DESIGN.live.items()}


wildcard_constraints:
    test=r"[\w.-]+",
    campaign=r"[\w.-]+",
    training=r"[\w.+-]+",


rule measure_training:
    input:
        imported=lambda w: [resource(name) for name in DESIGN.imported(w.campaign)],
    output:
        measurement=result("residency/training/{campaign}.json"),
    log:
        log_file("measure/{campaign}"),
    localrule: True
    conda:
        lambda w: GPU_ENV if DESIGN.needs_gpu(w.campaign) else ANALYSIS_ENV
    threads: lambda w: workflow.cores if DESIGN.needs_quiet(w.campaign, on_slurm()) else 1
    params:
        call=call(
            "campaigns:measure_training",
            mark="machine",
            campaign=lambda w: w.campaign,
            protocol=lambda w: DESIGN.protocol(w.campaign),
            job=lambda w: DESIGN.job(w.campaign),
        ),
        files=named_files,
        decisions=DECISIONS,
    shell:
        STEP


rule fit:
    input:
        anchors=lambda w: [resource(DESIGN.config.anchors)] if ANCHORS in w.training.split("+") else [],
        measurements=lambda w: expand(rules.measure_training.output, campaign=DESIGN.measured(w.training)),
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
        fit=lambda w: rules.fit.output.fit.format(training=DESIGN.training(w.test)),
        published_laws=resource("resources/reported/laws.yaml"),
        frozen_steps=lambda w: [resource(name) for name in DESIGN.frozen_steps([w.test])],
    output:
        prediction=result("residency/tests/{test}/prediction.json"),
    log:
        log_file("predict/{test}"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=lambda w: call("prediction:predict", **DESIGN.design(w.test))(w),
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


if DESIGN.sealed_ahead:

    ruleorder: predict_ahead > predict
    ruleorder: seal_ahead > seal

    rule predict_ahead:
        input:
            fit=rules.fit.output.fit.format(training=ANCHORS),
            published_laws=rules.predict.input.published_laws,
            frozen_steps=[resource(name) for name in DESIGN.frozen_steps(DESIGN.sealed_ahead)],
        output:
            predictions=expand(rules.predict.output, test=DESIGN.sealed_ahead),
        log:
            log_file("predict-ahead"),
        localrule: True
        conda:
            ANALYSIS_ENV
        params:
            call=call("prediction:predict_each", tests=[DESIGN.design(test) for test in DESIGN.sealed_ahead]),
            files=named_files,
        shell:
            STEP

    rule seal_ahead:
        input:
            predictions=rules.predict_ahead.output.predictions,
        output:
            seals=expand(rules.seal.output, test=DESIGN.sealed_ahead),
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
        lambda w: expand(MEASUREMENT, test=DESIGN.sharing_before(w.test)),
        seal=rules.seal.output.seal,
        imported=lambda w: [resource(name) for name in DESIGN.files_of(w.test)],
        reported=lambda w: [resource(name) for name in DESIGN.reported(DESIGN.held_out(w.test))],
    output:
        measurement=MEASUREMENT,
    log:
        log_file("measure/{test}"),
    localrule: True
    conda:
        lambda w: GPU_ENV if DESIGN.needs_gpu(DESIGN.held_out(w.test)) else ANALYSIS_ENV
    threads: lambda w: workflow.cores if DESIGN.needs_quiet(DESIGN.held_out(w.test), on_slurm()) else 1
    params:
        call=call(
            "campaigns:measure_held_out",
            mark=lambda w: "exact" if DESIGN.reported(DESIGN.held_out(w.test)) else "machine",
            test=lambda w: w.test,
            job=lambda w: DESIGN.job(DESIGN.held_out(w.test)),
            go_on=lambda w: bool(DESIGN.asked_of(DESIGN.held_out(w.test))) and not config["strict"],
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
        seal=rules.seal.output.seal.format(test=DESIGN.config.replay),
        measurement=rules.measure_held_out.output.measurement.format(test=DESIGN.config.replay),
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
            rules.measure_training.output, campaign=DESIGN.measured(DESIGN.training(w.test))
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
        seals=expand(rules.seal.output, test=DESIGN.tests),
        verdicts=expand(rules.verdict.output, test=DESIGN.attempted),
        mechanisms=rules.post_hoc.output.mechanisms,
        measurements=expand(
            MEASUREMENT, test=[*DESIGN.probed(with_curves=True), *DESIGN.probed(with_curves=False)]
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
            replay=DESIGN.config.replay,
            set_aside_evidence=list(SET_ASIDE.values()),
            run_name=RUN.name,
        ),
        files=named_files,
    shell:
        STEP


SUMMARIES += rules.residency_summary.output
RESULTS += [
    *expand(rules.measure_training.output, campaign=DESIGN.training_campaigns),
    *expand(rules.fit.output, training=DESIGN.fits),
    *expand([*rules.predict.output, *rules.seal.output], test=DESIGN.tests),
    *expand([*rules.measure_held_out.output, *rules.verdict.output], test=DESIGN.attempted),
    *expand(rules.draw_test.output, test=DESIGN.probed(with_curves=True)),
    *expand(rules.draw_experiment.output, test=DESIGN.probed(with_curves=False)),
    *rules.post_hoc.output,
    *rules.residency_summary.output,
]
