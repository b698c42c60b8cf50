# Needs the server tests in the config, their logs, and aiperf.
# Makes, for each test: loads → training runs → prediction → seal → held-out run → verdict. Then the claims.

from cachecliff.studies.servers.config import HELD_OUT, job_of, loads_of, subject_of

SERVERS = config["servers"]
AIPERF_ENV = str(HOME / "envs" / "aiperf.yaml")
MEASURED_SERVERS = [name for name, entry in SERVERS.items() if not entry["seal_only"]]
try:
    SERVER_JOBS = {name: job_of(entry, config.get("cluster")) for name, entry in SERVERS.items()}
except CachecliffError as error:
    launch.stop_planning(error)
SERVER_LOAD = result("servers/{server}/loads/{load}.jsonl")


wildcard_constraints:
    server=r"[\w.-]+",
    load=r"[\w.-]+",


rule write_load:
    input:
        lambda w: shards(SERVERS[w.server], SERVERS[w.server]["read"] | {"lengths_only": True}),
        files=lambda w: described_files(SERVERS[w.server]["with"]),
        logs=lambda w: log_files(SERVERS[w.server], source, RUN),
    output:
        load=SERVER_LOAD,
    log:
        log_file("servers/{server}/load-{load}"),
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "servers:write_load",
            mark="tolerance",
            test=lambda w: subject_of(w.server, w.load),
            keys=lambda w: SERVERS[w.server]["with"],
            read=lambda w: SERVERS[w.server]["read"],
            excerpt=lambda w: loads_of(SERVERS[w.server])[w.load],
        ),
        files=named_files,
    shell:
        STEP


rule measure_server_training:
    input:
        load=SERVER_LOAD,
        held_out=SERVER_LOAD.replace("{load}", HELD_OUT),
    output:
        measurement=result("servers/{server}/training/{load}/measurement.json"),
        export=result("servers/{server}/training/{load}/export.jsonl"),
    log:
        log_file("servers/{server}/measure-{load}"),
    localrule: True
    conda:
        AIPERF_ENV
    threads: lambda w: 1 if on_slurm() else workflow.cores
    params:
        call=call(
            "servers:measure_training",
            mark="machine",
            subject=lambda w: subject_of(w.server, w.load),
            test=lambda w: subject_of(w.server),
            keys=lambda w: SERVERS[w.server]["with"],
            job=lambda w: SERVER_JOBS[w.server],
        ),
        files=named_files,
        decisions=DECISIONS,
    shell:
        STEP


def of_training(pattern):
    return lambda w: expand(pattern, server=w.server, load=list(SERVERS[w.server]["training"]))


rule predict_server:
    input:
        files=rules.write_load.input.files,
        training_loads=of_training(SERVER_LOAD),
        measurements=of_training(rules.measure_server_training.output.measurement),
        exports=of_training(rules.measure_server_training.output.export),
        load=SERVER_LOAD.replace("{load}", HELD_OUT),
    output:
        calibration=result("servers/{server}/calibration.json"),
        prediction=result("servers/{server}/prediction.json"),
    log:
        log_file("servers/{server}/predict"),
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "servers:predict",
            mark="tolerance",
            test=lambda w: subject_of(w.server),
            keys=lambda w: SERVERS[w.server]["with"],
            names=lambda w: list(SERVERS[w.server]["training"]),
        ),
        files=named_files,
    shell:
        STEP


rule seal_server:
    input:
        prediction=rules.predict_server.output.prediction,
    output:
        seal=result("servers/{server}/seal.json"),
    log:
        log_file("servers/{server}/seal"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("servers:seal_prediction", timestamp_url=config.get("receipts", {}).get("timestamp_url")),
        files=named_files,
        decisions=DECISIONS,
    shell:
        STEP


rule measure_server:
    input:
        seal=rules.seal_server.output.seal,
        load=SERVER_LOAD.replace("{load}", HELD_OUT),
    output:
        measurement=result("servers/{server}/measurement.json"),
        export=result("servers/{server}/export.jsonl"),
    log:
        log_file("servers/{server}/measure"),
    localrule: True
    conda:
        AIPERF_ENV
    threads: lambda w: 1 if on_slurm() else workflow.cores
    params:
        call=call(
            "servers:measure_held_out",
            mark="machine",
            test=lambda w: subject_of(w.server),
            job=lambda w: SERVER_JOBS[w.server],
        ),
        files=named_files,
        decisions=DECISIONS,
    shell:
        STEP


rule server_verdict:
    input:
        seal=rules.seal_server.output.seal,
        measurement=rules.measure_server.output.measurement,
        export=rules.measure_server.output.export,
    output:
        verdict=result("servers/{server}/verdict.json"),
    log:
        log_file("servers/{server}/verdict"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call("servers:give_verdict"),
        files=named_files,
    shell:
        STEP


rule draw_server:
    input:
        **rules.server_verdict.input,
    output:
        figure=figure("servers/{server}/requests"),
    log:
        log_file("servers/{server}/draw"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("servers:draw"),
        files=named_files,
    shell:
        STEP


rule servers_summary:
    input:
        seals=expand(rules.seal_server.output, server=SERVERS),
        measurements=expand(rules.measure_server.output.measurement, server=MEASURED_SERVERS),
        exports=expand(rules.measure_server.output.export, server=MEASURED_SERVERS),
        verdicts=expand(rules.server_verdict.output, server=MEASURED_SERVERS),
    output:
        summary=result("servers/summary.json"),
    log:
        log_file("servers/summary"),
    localrule: True
    conda:
        ANALYSIS_ENV
    params:
        call=call(
            "servers:summarise", titles={name: entry.get("title", name) for name, entry in SERVERS.items()}
        ),
        files=named_files,
    shell:
        STEP


SUMMARIES += rules.servers_summary.output
RESULTS += [
    *expand([*rules.predict_server.output, *rules.seal_server.output], server=SERVERS),
    *expand(
        [*rules.measure_server.output, *rules.server_verdict.output, *rules.draw_server.output],
        server=MEASURED_SERVERS,
    ),
    *rules.servers_summary.output,
]
for name, entry in SERVERS.items():
    RESULTS += expand(SERVER_LOAD, server=name, load=list(loads_of(entry)))
    RESULTS += expand(rules.measure_server_training.output, server=name, load=list(entry["training"]))
    for load in entry["training"] if entry["seal_only"] else loads_of(entry):
        MEASUREMENTS[subject_of(name, load)] = (SERVER_JOBS[name], {"kind": "server"})
