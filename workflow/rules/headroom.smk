# Needs the traces in the config and the publication's figures.
# Makes each trace's counts, curve and controls in a job of its own, then the figures and the claims.

from cachecliff.studies.headroom.config import read_keys

TRACES = config["headroom"]["traces"]
HEADROOM_PUBLICATION = resource("resources/reported/headroom.yaml")


wildcard_constraints:
    trace=r"[\w.-]+",


rule replay_trace:
    input:
        lambda w: shards(TRACES[w.trace], read_keys(TRACES[w.trace])),
        logs=lambda w: log_files(TRACES[w.trace], source, RUN),
        publication=HEADROOM_PUBLICATION,
    output:
        counts=result("headroom/traces/{trace}.json"),
    log:
        log_file("headroom/{trace}"),
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "headroom:replay_trace",
            name=lambda w: w.trace,
            settings=lambda w: TRACES[w.trace],
            gpu_tokens=config["headroom"]["gpu_tokens"],
        ),
        files=named_files,
    shell:
        STEP


rule draw_headroom:
    input:
        traces=expand(rules.replay_trace.output, trace=TRACES),
    output:
        by_trace=figure("headroom/by-trace"),
        curves=figure("headroom/curves"),
        controls=figure("headroom/controls"),
    log:
        log_file("headroom-figures"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("headroom:draw"),
        files=named_files,
    shell:
        STEP


rule headroom_summary:
    input:
        traces=rules.draw_headroom.input.traces,
        publication=HEADROOM_PUBLICATION,
        pins=resource(config["sources"]),
    output:
        summary=result("headroom/summary.json"),
    log:
        log_file("headroom-summary"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("headroom_claims:summarise", own=not checks("headroom")),
        files=named_files,
    shell:
        STEP


SUMMARIES += rules.headroom_summary.output
RESULTS += [*rules.draw_headroom.input, *rules.draw_headroom.output, *rules.headroom_summary.output]
