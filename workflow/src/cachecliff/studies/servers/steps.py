"""The steps that need no server: write each load, calibrate and predict, and sum up."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from cachecliff import settings
from cachecliff.calibration.benchmarks import Benchmark
from cachecliff.calibration.loads import fitted_as
from cachecliff.calibration.measurements import Measurements
from cachecliff.calibration.own import fit_calibration, starting_constants
from cachecliff.calibration.ranges import untested
from cachecliff.calibration.replay import Portion, excerpt_of, mooncake_lines
from cachecliff.calibration.results import add_benchmark
from cachecliff.calibration.sent import forecast_of
from cachecliff.calibration.verdict import PER_REQUEST, Tolerances
from cachecliff.errors import InputError, naming
from cachecliff.evidence import Evidence, weakest
from cachecliff.files import read_as, read_json, rounded_json_bytes, sha256_file
from cachecliff.hardware.calibration import Calibration, shipped_calibration
from cachecliff.records import Json, encode
from cachecliff.report import server_test
from cachecliff.runner.dispatch.server import ServerMeasurement, read_export
from cachecliff.simulator import Deployment, Load, Workload, simulate, workload_of
from cachecliff.simulator.spec import deployment_of
from cachecliff.studies.inputs import read_logs
from cachecliff.studies.servers.measuring import protocol_of
from cachecliff.studies.servers.sealed import ServerSeal, ServerVerdict, judged
from cachecliff.traces import Trace, read_trace


def write_load(
    *, test: str, keys: Json, read: Json, excerpt: Json, files: list[Path], logs: list[Path], load: Path
) -> None:
    """What can be wrong with a load shows here, before a server is paid for."""
    with naming(test):
        log, rule = read_logs(logs, read | {"lengths_only": True}), Tolerances()
        if log.times_ns is None:
            raise InputError("the log has no times, and a server test replays it on its own clock.")
        trace = excerpt_of(log, settings.build(Portion, excerpt))
        if trace.requests < rule.least_requests:
            raise InputError(f"this load has only {trace.requests} requests. Widen its `window`.")
        refused = int(np.sum(~simulate(deployment_of(keys), _workload(trace)).served))
        if refused > rule.failures * trace.requests:
            raise InputError(
                f"the server in `with` would refuse {refused:,} of this load's {trace.requests:,} requests."
            )
    with load.open("w") as file:
        file.writelines(mooncake_lines(trace))


def _workload(trace: Trace) -> Workload:
    return workload_of(trace, Load(ties="keep", max_tokens="exact"))


def _read_load(path: Path) -> Trace:
    return read_trace(path, time_unit="ms", ids="whole", lengths_only=True)


def _calibrated(keys: Json, runs: list[tuple[Benchmark, Trace]]) -> tuple[Deployment, Calibration, str]:
    """Training that the model cannot explain leaves the constants as they were, and the test goes on."""
    deployment, measured = deployment_of(keys), Measurements()
    given = deployment.server.calibration if deployment.server else shipped_calibration()
    if not runs:
        return deployment, given, server_test.basis_of(None, "")
    try:
        for benchmark, log in runs:
            add_benchmark(measured, benchmark, deployment, log)
        fitted, _ = fit_calibration(measured, starting_constants(measured))
    except InputError as error:
        return deployment, given, server_test.basis_of(None, str(error))
    return fitted_as(deployment, fitted), fitted, server_test.basis_of(fitted, "")


def predict(
    *,
    test: str,
    keys: Json,
    names: list[str],
    files: list[Path],
    training_loads: list[Path],
    measurements: list[Path],
    exports: list[Path],
    load: Path,
    calibration: Path,
    prediction: Path,
) -> None:
    """A run that shared its server calibrates nothing. `calibration` gets the constants that were used."""
    with naming(test):
        runs = [
            (replace(read_export(export.read_text()), place=name), _read_load(path))
            for name, export, path, taken in zip(names, exports, training_loads, measurements, strict=True)
            if "other traffic" not in (read_json(taken)["inconclusive"] or "")
        ]
        deployment, fitted, basis = _calibrated(keys, runs)
        trace = _read_load(load)
        workload = _workload(trace)
        found = forecast_of(deployment, workload)
    calibration.write_bytes(fitted.to_json())
    columns = {name: getattr(found, name) for name in PER_REQUEST} | {"output_tokens": workload.output_tokens}
    training = dict(zip(names, map(sha256_file, measurements), strict=True))
    sealed = ServerSeal(
        test,
        protocol_of(load, keys),
        training | {f"file {number}, {path.name}": sha256_file(path) for number, path in enumerate(files, 1)},
        Tolerances(),
        weakest([Evidence.MODELLED, trace.evidence]),
        basis,
        untested(deployment, workload),
        found.figures,
        found.refused,
        found.preemptions,
        found.cache_tokens,
        {
            name: tuple(
                None if math.isnan(x) else int(x) if name.endswith("tokens") else x for x in column.tolist()
            )
            for name, column in columns.items()
        },
    )
    prediction.write_bytes(rounded_json_bytes(encode(sealed)))


def draw(*, seal: Path, measurement: Path, export: Path, figure: list[Path]) -> None:
    found = judged(read_as(ServerSeal, seal), read_as(ServerMeasurement, measurement), export.read_bytes())
    server_test.requests_figure(found).write(figure)


def summarise(
    *,
    titles: Json,
    seals: list[Path],
    measurements: list[Path],
    exports: list[Path],
    verdicts: list[Path],
    summary: Path,
) -> None:
    """`titles` and `seals` are those of every test, and the other lists those of the tests that were measured."""
    given = [read_as(ServerVerdict, path) for path in verdicts]
    measured = {row[0].test: row for row in zip(given, measurements, exports, strict=True)}
    tests = []
    for (name, title), path in zip(titles.items(), seals, strict=True):
        sealed = read_as(ServerSeal, path)
        test = server_test.SealedServer.of(
            name, title, sealed.evidence, sealed.basis, sealed.untested, sealed.figures
        )
        if sealed.test in measured:
            verdict, measurement, export = measured[sealed.test]
            found = judged(sealed, read_as(ServerMeasurement, measurement), export.read_bytes())
            test = test.judged(found, verdict.exploratory)
        tests.append(test)
    summary.write_bytes(rounded_json_bytes(encode(server_test.summary_of(tests), every_field=True)))
