# Needs every part's results. Makes the claims table, the report and the receipt, and puts the run in place.

from cachecliff.runner.receipt import placed_list


rule claims:
    input:
        summaries=SUMMARIES,
    output:
        claims=result("claims.json"),
    log:
        log_file("claims"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("overview:gather_claims"),
        files=named_files,
    shell:
        STEP


rule report:
    input:
        results=[*RESULTS, *rules.claims.output],
    output:
        page=report(result("report.html"), caption=caption("report"), category="Report"),
    log:
        log_file("report"),
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "overview:write_report",
            own=not config["publications"],
            names=[
                str(Path(path).relative_to(RUN.staged.results)) for path in [*RESULTS, *rules.claims.output]
            ],
        ),
        files=named_files,
    shell:
        STEP


RESULTS = [str(path) for path in [*RESULTS, *rules.claims.output, *rules.report.output]]


rule receipt:
    input:
        results=RESULTS,
    output:
        receipt=str(RUN.staged.manifest),
    log:
        log_file("receipt"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("receipt:write_receipt", record=False, config=launch.recorded_config(config)),
        files=named_files,
    shell:
        STEP


rule publish:
    input:
        results=RESULTS,
        receipt=rules.receipt.output.receipt,
    output:
        str(placed_list(RUN)),
    log:
        log_file("publish"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("receipt:publish", record=False),
        files=named_files,
    shell:
        STEP


# So that a result can be named as a target. `update` keeps Snakemake from deleting it first.
rule placed:
    input:
        rules.publish.output,
    output:
        update(str(RUN.results / "{name}")),
    log:
        log_file("placed/{name}"),
    localrule: True
    conda:
        ANALYSIS_ENV
    shell:
        "ls {output:q} > {log:q} 2>&1"
