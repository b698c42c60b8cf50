"""`calibrate` on what the benchmarks write, for a server that is slower than the model says."""

import re

import pytest

import cachecliff
from cachecliff.files import read_as
from cachecliff.runner.home import HOME
from cachecliff.simulator import workload_of
from cachecliff.studies.servers import steps
from cachecliff.studies.servers.sealed import ServerSeal
from servers import written
from servers.test_check import FLAGS, LOG, SERVER, benchmark, measured, replay
from servers.written import saved

SLOWED = 1.5


def test_runs_of_three_tools_mend_the_prediction_of_a_fourth(cli, tmp_path):
    tools = {2: written.aiperf, 8: written.guidellm, 32: written.sglang}
    runs = [saved(tmp_path / f"{n}.json", tool(benchmark(n, SLOWED))) for n, tool in tools.items()]
    other = saved(tmp_path / "other.json", written.vllm(benchmark(None, SLOWED)))
    done = cli("calibrate", *runs, *FLAGS, "--check", other, "-o", tmp_path / "mine.json")
    rows = re.findall(r"Mean TPOT +([\d.]+)% +([\d.]+)% +(\d) run", done.out)
    assert [count for *_, count in rows] == ["3", "1"]
    for before, after, _ in rows:
        assert float(after) < 10 < 25 < float(before)
    assert cachecliff.check(other, **SERVER).verdict == "disagrees"
    mended = cachecliff.check(other, **SERVER, calibration=tmp_path / "mine.json").metrics["tpot_mean_s"]
    assert mended.predicted == pytest.approx(mended.measured, rel=0.1)


@pytest.mark.parametrize(("tool", "log"), [(written.aiperf, None), (written.vllm, LOG)])
def test_hits_are_not_taken_for_a_faster_prefill(tmp_path, tool, log):
    done = cachecliff.calibrate(saved(tmp_path / "run.json", tool(replay())), log, **SERVER)
    assert done.calibration.constants.gemm_16bit == pytest.approx(done.start.gemm_16bit, rel=0.05)
    assert "Nothing was left out" in done.in_words()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_table_saved_on_windows_gives_the_same_fit(cli, tmp_path, encoding):
    table = HOME / "resources/ttft-measurements.csv"
    (tmp_path / "times.csv").write_text(f"Mesures réelles\n{table.read_text()}", encoding)
    assert (
        cli("calibrate", tmp_path / "times.csv", "--json").out == cli("calibrate", table, "--json").out != ""
    )


@pytest.mark.parametrize(("slowed", "used"), [(SLOWED, True), (0.01, False)])
def test_a_studys_training_calibrates_its_prediction_unless_nothing_explains_it(tmp_path, slowed, used):
    loads = [tmp_path / "first.jsonl", tmp_path / "held-out.jsonl"]
    same = {"test": "server/mine", "keys": SERVER, "files": []}
    for load, start in zip(loads, (0, "5min"), strict=True):
        steps.write_load(**same, read={}, excerpt={"start": start, "window": "3min"}, logs=[LOG], load=load)
    first, held_out = (measured(workload_of(cachecliff.read_trace(load)), slowed) for load in loads)
    export, prediction = saved(tmp_path / "export.jsonl", written.aiperf(first)), tmp_path / "prediction.json"
    training = {
        "names": ["first"],
        "training_loads": loads[:1],
        "measurements": [saved(tmp_path / "m.json", [{"inconclusive": None}])],
        "exports": [export],
    }
    steps.predict(
        **same, **training, load=loads[1], calibration=tmp_path / "mine.json", prediction=prediction
    )
    sealed = read_as(ServerSeal, prediction)
    assert ("were not used" not in sealed.basis, sealed.evidence) == (used, "synthetic")
    assert (sealed.figures["tpot_mean_s"][0] == pytest.approx(held_out.tpot.mean(), rel=0.1)) == used
