"""The real host code, through the real bindings, against the test driver. This checks wiring, not physics."""

import hashlib
import json
import os
import sys
from collections import Counter
from itertools import pairwise

import pytest

from cachecliff import CachecliffError
from cachecliff.probe.measurement import read_measurement

MIB = 2**20
L2 = 96 * MIB
# The test driver's limit before the probe runs, and what it grants when asked for the most.
LIMIT_BEFORE, GRANTED = 18 * MIB, 60 * MIB
KERNELS = ("spin", "pollute", "produce", "sample", "consume")
BYTE_TRUE = {"kind": "byte-true", "blobs": [0.5], "levels": [0, 0.6, 0.8, 1.2], "repeats": 5}


@pytest.fixture(scope="module")
def l40s(on_test_driver):
    run = on_test_driver({"device": "cuda", "model": "NVIDIA L40S", "l2_bytes": L2})
    assert run.code == 0, run.err
    return run


@pytest.fixture(scope="module")
def trials(l40s):
    """The calls of each trial, from its gate to the wait that ends it. The first is the self-check's."""
    found, names = [], [call.name for call in l40s.calls]
    for index, pair in enumerate(pairwise(names)):
        if pair == ("spin", "cuEventRecord") and names[index + 2] == "pollute":
            found.append(l40s.calls[index : names.index("cuStreamSynchronize", index)])
    return found[1:]


def launches(trial):
    return [call for call in trial if call.name in KERNELS]


def assert_everything_given_back(calls):
    names = Counter(call.name for call in calls)
    assert [call.value for call in calls if call.name == "cuCtxSetLimit"][-1] == LIMIT_BEFORE
    ending = [call.name for call in calls if call.name not in ("cuStreamSynchronize", "cuEventDestroy")][-7:]
    assert ending == [
        *("cuCtxResetPersistingL2Cache", "cuCtxSetLimit", "cuMemFree", "cuStreamDestroy"),
        *("cuModuleUnload", "cuCtxPopCurrent", "cuDevicePrimaryCtxRelease"),
    ]
    assert names["cuEventCreate"] == names["cuEventDestroy"]
    assert not any(getattr(call, "busy", 0) for call in calls)


def test_whole_l40s_campaign_is_synthetic_sealed_and_small(l40s):
    measurement = read_measurement(l40s.output)
    assert measurement.evidence == "synthetic"
    assert measurement.seal == hashlib.sha256(l40s.seal.read_bytes()).hexdigest()
    assert [(len(curve.pollution_bytes), curve.arm) for curve in measurement.curves] == [
        *[(14, "unprotected")] * 3,
        *[(14, "protected")] * 3,
    ]
    assert [curve.arm for curve in measurement.controls] == ["clean-blob", "delay-only", "set-aside-only"]
    assert l40s.output.stat().st_size < 2 * MIB


def test_sidecar(l40s):
    device = read_measurement(l40s.output).device
    assert (device["name"], device["compute_capability"], device["l2_bytes"]) == ("NVIDIA L40S", "8.9", L2)
    assert (device["set_aside_bytes"], device["baseline_set_aside_bytes"]) == (GRANTED, 0)
    state = {"driver": "0.test", "sm_clock_mhz": 1000, "memory_clock_mhz": 2000, "mig": False}
    assert device["before"] == device["after"] == state | {"other_processes": 1}


def test_both_estimators_find_the_cliff_of_the_drivers_lru_cache(l40s):
    for curve in read_measurement(l40s.output).unprotected:
        assert curve.half_survival_bytes == pytest.approx(L2 - curve.blob_bytes / 2, abs=0.01 * L2)
        ramp = [min(max((L2 - size) / curve.blob_bytes, 0), 1) for size in curve.pollution_bytes]
        assert curve.sampled.absolute == pytest.approx(ramp, abs=0.03)
        assert curve.whole_read.absolute == pytest.approx(ramp, abs=0.03)


def test_protected_arm_keeps_what_fits_in_the_set_aside(l40s):
    kept = [curve.sampled.absolute[-1] for curve in read_measurement(l40s.output).curves[3:]]
    assert kept == pytest.approx([1, 1, GRANTED / L2], abs=0.02)


def test_a_trial_is_queued_whole_and_only_the_consumer_is_timed(trials):
    assert len(trials) == 20 * (6 * (2 * 14 + 2) + 3 * (2 * 7 + 2))
    for trial in trials:
        _, flush, producer, *_ = launches(trial)
        assert (flush.name, flush.bytes) == ("pollute", 4 * L2)
        assert flush.at != producer.at
        ending = [call.name for call in trial[4:]]
        assert ending[-3:] == ["cuEventRecord", "consume", "cuEventRecord"] or ending[1:] == [
            "produce",
            "sample",
        ]
        assert {call.name for call in trial} <= {*KERNELS, "cuEventRecord"}
        assert all(call.threads == 1 for call in launches(trial) if call.name in ("spin", "sample"))


def test_cells_are_shuffled(trials):
    timed = [launches(trial) for trial in trials if trial[-1].name == "sample"]
    order = [(calls[2].bytes, calls[3].bytes) for calls in timed if not calls[0].limit]
    first, second = order[:56], order[56:112]
    assert sorted(first) == sorted(second)
    assert first != second != sorted(second)


def test_window_covers_the_blob_in_its_producer_and_consumer_only(trials):
    protected = [launches(trial) for trial in trials if launches(trial)[2].window]
    assert len(protected) == 20 * 3 * 2 * 14
    for calls in protected:
        producer = calls[2]
        assert [call for call in calls if call.window] == [producer, calls[-1]]
        for call in (producer, calls[-1]):
            assert (call.window, call.window_bytes, call.limit) == (producer.at, producer.bytes, GRANTED)
            assert call.ratio == pytest.approx(min(1, GRANTED / producer.bytes), abs=1e-5)
            assert (call.hit, call.miss) == (2, 0)


def test_limit_is_zero_for_the_unprotected_arm_and_its_controls(trials):
    limits = Counter(launches(trial)[0].limit for trial in trials)
    assert limits == {0: 20 * (3 * 30 + 2 * 16), GRANTED: 20 * (3 * 30 + 16)}


def test_persisting_lines_are_demoted_before_the_next_flush(l40s):
    marked = False
    for call in l40s.calls:
        if call.name == "cuCtxResetPersistingL2Cache":
            marked = False
        elif call.name == "pollute" and call.bytes == 4 * L2:
            assert not marked
        elif call.name in KERNELS and call.window:
            marked = True


def test_everything_is_given_back(l40s):
    assert_everything_given_back(l40s.calls)


def test_limit_is_restored_after_a_failure_in_the_protected_arm(on_test_driver):
    healthy = [call for call in on_test_driver().calls if call.name in KERNELS]
    number = 1 + next(index for index, call in enumerate(healthy) if call.window)
    run = on_test_driver(FAKE_CUDA_FAIL=f"cuLaunchKernelEx:{number}")
    assert (run.code, run.output.exists()) == (1, False)
    assert "cuLaunchKernelEx failed with CUDA_ERROR_LAUNCH_FAILED" in run.err
    assert_everything_given_back(run.calls)


def test_limit_is_restored_when_the_scheduler_ends_the_job(on_test_driver):
    run = on_test_driver(FAKE_CUDA_QUIRK="sigterm")
    assert (run.code, run.output.exists()) == (143, False)
    assert_everything_given_back(run.calls)


@pytest.mark.parametrize("quirk", ["mig", "mps-silent"])
def test_set_conflict_without_a_set_aside_is_inconclusive(on_test_driver, quirk):
    measurement = read_measurement(on_test_driver({"kind": "set-conflict"}, FAKE_CUDA_QUIRK=quirk).output)
    assert "as under M" in measurement.inconclusive
    assert [one.outcome for one in measurement.judgements] == ["inconclusive"]


def test_set_conflict_refuses_timings_from_a_launch_that_missed_its_sm(on_test_driver):
    cache = {"FAKE_CUDA_CACHE": "", "FAKE_CUDA_L2": str(MIB // 2), "FAKE_CUDA_QUIRK": "other-sm"}
    run = on_test_driver({"kind": "set-conflict", "tries": 1}, **cache)
    assert (run.code, run.output.exists()) == (1, False)
    assert "never reached SM 7" in run.err
    assert [call.value for call in run.calls if call.name == "cuCtxSetLimit"][-1] == LIMIT_BEFORE


def test_window_is_cut_to_the_largest_the_card_takes(on_test_driver):
    run = on_test_driver(FAKE_CUDA_QUIRK="small-window")
    assert run.code == 0
    assert {call.window_bytes for call in run.calls if getattr(call, "window", 0)} == {L2 / 4}


@pytest.mark.parametrize(
    ("quirk", "said"), [("mig", "MIG"), ("mps", "UNSUPPORTED"), ("mps-silent", "ignores")]
)
def test_without_a_set_aside_the_protected_arm_is_recorded_as_unavailable(on_test_driver, quirk, said):
    run = on_test_driver(FAKE_CUDA_QUIRK=quirk)
    measurement = read_measurement(run.output)
    assert said in measurement.protected_unavailable
    assert [curve.arm for curve in measurement.curves] == ["unprotected"] * 2
    assert measurement.device["before"]["mig"] == (quirk == "mig")
    assert not any(getattr(call, "window", 0) for call in run.calls)


def test_hits_no_faster_than_misses_are_inconclusive(on_test_driver):
    run = on_test_driver(FAKE_CUDA_QUIRK="no-cache")
    assert run.code == 0
    assert "references overlap" in read_measurement(run.output).inconclusive


@pytest.mark.parametrize(
    ("quirk", "code", "said"),
    [
        ("no-device", 2, "no usable NVIDIA GPU (cuInit failed with CUDA_ERROR_NO_DEVICE)"),
        ("old-driver", 2, "supports CUDA 12.6, too old for NVRTC 13"),
        ("wrong-sum", 1, "does not see what the producer wrote"),
        ("no-wait", 1, "not waited for"),
    ],
)
def test_refuses_to_measure(on_test_driver, quirk, code, said):
    run = on_test_driver(FAKE_CUDA_QUIRK=quirk)
    assert (run.code, run.output.exists()) == (code, False)
    assert said in run.err


@pytest.mark.parametrize("card", [{"FAKE_CUDA_NAME": "NVIDIA L40"}, {"FAKE_CUDA_L2": str(48 * MIB)}])
def test_another_card_is_refused_before_anything_runs_on_it(on_test_driver, card):
    run = on_test_driver({"device": "cuda", "model": "NVIDIA L40S", "l2_bytes": L2}, **card)
    assert (run.code, run.output.exists()) == (2, False)
    assert "the protocol is for" in run.err
    assert [call.name for call in run.calls] == ["cuInit"]


def test_an_h100_scales_the_campaign_to_its_own_l2(on_test_driver):
    run = on_test_driver(FAKE_CUDA_NAME="NVIDIA H100 80GB HBM3", FAKE_CUDA_L2=str(50 * MIB))
    assert [curve.blob_bytes for curve in read_measurement(run.output).unprotected] == [25 * MIB, 50 * MIB]


def test_needs_only_numpy_and_the_back_end(on_test_driver, tmp_path):
    allowed = {"cachecliff", "numpy", "cuda", "pynvml", *sys.stdlib_module_names}
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "class Blocker:\n"
        "    def find_spec(name, path=None, target=None):\n"
        f"        if name.partition('.')[0] not in {allowed!r} and not name.startswith('_sysconfigdata'):\n"
        "            raise ModuleNotFoundError(name, name=name)\n"
        "sys.meta_path.insert(0, Blocker)\n"
        "print('blocking', file=sys.stderr)\n"
    )
    run = on_test_driver(PYTHONPATH=str(tmp_path))
    assert (run.code, run.err.splitlines()[0]) == (0, "blocking")
    assert read_measurement(run.output).inconclusive is None


def path_with_ncu(folder, script):
    (folder / "ncu").write_text(f"#!{sys.executable}\n{script}")
    (folder / "ncu").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


STAND_IN_NCU = """
import json, os, pathlib, re, subprocess, sys
here, log = pathlib.Path(sys.argv[0]).parent, sys.argv.index("--log-file") + 1
(here / "arguments.json").write_text(json.dumps(sys.argv[1:log]))
subprocess.run(sys.argv[log + 1:], env=os.environ | {"FAKE_CUDA_LOG": str(here / "profiled.log")}, check=True)
with open(sys.argv[log], "w") as out:
    print("==PROF== Connected to process 1", file=out)
    print('"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"', file=out)
    launches = (here / "profiled.log").read_text()
    for index, missed in enumerate(re.findall(r"consume .* missed=(\\d+)", launches)):
        print(f'"{index}","consume","dram__bytes_read.sum","byte","{int(missed):,}"', file=out)
"""


def test_byte_true_check_puts_each_count_in_its_cell(on_test_driver, tmp_path):
    run = on_test_driver(BYTE_TRUE, PATH=path_with_ncu(tmp_path, STAND_IN_NCU))
    measurement = read_measurement(run.output)
    assert measurement.curves[0].byte_true.absolute == pytest.approx([1, 0.8, 0.4, 0], abs=0.01)
    assert (measurement.byte_true_verdict, measurement.evidence) == ("agrees", "synthetic")
    arguments = " ".join(json.loads((tmp_path / "arguments.json").read_text()))
    assert "--cache-control none --replay-mode application --clock-control none" in arguments


@pytest.mark.slow
def test_byte_true_check_agrees_on_a_set_associative_cache(on_test_driver, tmp_path):
    cache = {"FAKE_CUDA_CACHE": "two-partitions random", "FAKE_CUDA_L2": str(8 * MIB)}
    run = on_test_driver(
        BYTE_TRUE | {"levels": [0, 0.3, 0.6]}, PATH=path_with_ncu(tmp_path, STAND_IN_NCU), **cache
    )
    assert read_measurement(run.output).byte_true_verdict == "agrees"


def test_byte_true_check_passes_on_the_profilers_refusal(on_test_driver, tmp_path):
    script = "print('==ERROR== ERR_NVGPUCTRPERM - no permission'); raise SystemExit(1)"
    run = on_test_driver(BYTE_TRUE, PATH=path_with_ncu(tmp_path, script))
    assert (run.code, run.output.exists()) == (1, False)
    assert "counted 0 of 20 launches. ==ERROR== ERR_NVGPUCTRPERM" in run.err


def test_byte_true_check_needs_ncu(on_test_driver, tmp_path):
    run = on_test_driver(BYTE_TRUE, PATH=str(tmp_path))
    assert run.code == 2
    assert "Put ncu on the PATH" in run.err


@pytest.mark.usefixtures("driver_environment")
@pytest.mark.parametrize("count", ['"Mbyte","25"', '"byte","n/a"', '"byte","1.024"'])
def test_a_count_that_is_not_in_whole_bytes_is_refused(count):
    from cachecliff.probe.cuda.profiler import parse_ncu_csv

    with pytest.raises(CachecliffError, match="not as a count of bytes"):
        parse_ncu_csv(f'"Metric Name","Metric Unit","Metric Value"\n"dram__bytes_read.sum",{count}\n')
