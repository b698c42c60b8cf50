import getpass
import json
import os
import socket
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

from cachecliff import InputError
from cachecliff.probe.cpu import campaign as cpu
from cachecliff.probe.cpu import kernels
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import parse_measurement
from cachecliff.probe.run import measure

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="the CPU probe needs Linux")
QUICK = {"blobs": [0.5], "levels": [0, 0.5, 1, 2], "repeats": 5, "tries": 3}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Describe a made-up machine to the probe: its caches for each CPU, and its /proc/cpuinfo."""
    monkeypatch.setattr(cpu, "CPUS", tmp_path)
    monkeypatch.setattr(cpu, "CPUINFO", tmp_path / "cpuinfo")

    def describe(l2_sizes, about="model name\t: AMD EPYC 7763  64-Core Processor"):
        (tmp_path / "cpuinfo").write_text("".join(f"processor\t: {n}\n{about}\n\n" for n in l2_sizes))
        for number, l2_size in l2_sizes.items():
            caches = [(1, "Data", "32K"), (2, "Unified", l2_size), (3, "Unified", "32768K")]
            for index, (level, kind, size) in enumerate(caches):
                folder = tmp_path / f"cpu{number}/cache/index{index}"
                folder.mkdir(parents=True)
                facts = {"level": level, "type": kind, "size": size, "coherency_line_size": 64}
                for name, value in (facts | {"shared_cpu_list": number}).items():
                    if value is not None:
                        (folder / name).write_text(f"{value}\n")

    return describe


def test_a_real_campaign_gives_a_sound_file_and_gives_the_cores_back():
    """What it finds depends on the machine's load. The next two tests show that it looks rightly."""
    allowed = os.sched_getaffinity(0)
    document = measure(parse_protocol(QUICK | {"kind": "pollution", "device": "cpu"}), "ab" * 32)
    measurement = parse_measurement(json.loads(json.dumps(document)))
    assert (measurement.evidence, measurement.seal) == ("measured", "ab" * 32)
    assert os.sched_getaffinity(0) == allowed


class CachedMemory:
    """Words behind an LRU cache of 64-byte lines, with a clock. A write may take the room of two lines."""

    def __init__(self, lines, write_weight, far_after=None):
        """With `far_after`, every third miss comes from DRAM once its line has been unused for so many reads."""
        self.far_after, self.used, self.reads = far_after, {}, 0
        self.words, self.now_ns, self.held, self.lines, self.write_weight = (
            None,
            0,
            OrderedDict(),
            lines,
            write_weight,
        )

    def touch(self, line):
        self.reads += 1
        far = self.far_after and line % 3 == 0 and self.reads - self.used.get(line, 0) > self.far_after
        self.now_ns += 5 if self.held.pop(line, False) else 150 if far else 30
        self.used[line] = self.reads
        self.held[line] = True
        if len(self.held) > self.lines:
            self.held.popitem(last=False)

    def __getitem__(self, at):
        self.touch(at // 8)
        return self.words[at]

    def __setitem__(self, at, value):
        self.touch(at // 8)
        if self.write_weight == 2 and value == at:
            self.touch(-1 - at // 8)

    def clock(self, _):
        self.now_ns += 100
        return self.now_ns


def run_on(memory, system, monkeypatch):
    system(dict.fromkeys(os.sched_getaffinity(0), "64K"))
    trial = kernels.run_trial.plain

    def run_trial(settings, words, *rest):
        memory.words = words
        return trial(settings, memory, *rest)

    monkeypatch.setattr(kernels, "run_trial", run_trial)
    monkeypatch.setattr(kernels, "_read", kernels._read.plain)
    monkeypatch.setattr(kernels, "_now_ns", memory.clock)


def test_lines_timed_alone_find_the_cliff_where_a_busy_l3_hides_it_from_the_chase(system, monkeypatch):
    run_on(CachedMemory(1024, 1, far_after=3000), system, monkeypatch)
    grid = {"blobs": [0.5], "levels": [0, 0.4, 0.6, 0.8, 1.2, 2], "repeats": 5, "tries": 1}
    chase, lines = (
        parse_measurement(measure(parse_protocol(grid | {"timing": timing}))).curves[0]
        for timing in ("chase", "lines")
    )
    assert chase.half_survival_bytes is None
    assert 0.75 - 128 / 1024 < lines.half_survival_bytes / 2**16 < 0.75
    assert lines.sampled.absolute[-1] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("write_weight", "outcome"), [(1, "same"), (2, "harsher")])
def test_the_same_trials_find_the_cliff_of_a_simulated_cache(system, monkeypatch, write_weight, outcome):
    run_on(CachedMemory(1024, write_weight), system, monkeypatch)
    grid = {"blobs": [0.5], "levels": [0, 0.3, 0.4, 0.6, 0.7, 0.8, 1.2], "repeats": 5, "tries": 1}
    measurement = parse_measurement(measure(parse_protocol({"kind": "pollution", "device": "cpu", **grid})))
    (reads,) = measurement.unprotected
    assert (reads.sampled.absolute[0], reads.sampled.absolute[-1]) == pytest.approx((1, 0), abs=0.01)
    # L − b/2, less the lines that the chase's own misses push out of so small a cache.
    assert 0.75 - 128 / 1024 < reads.half_survival_bytes / 2**16 < 0.75
    assert [one.outcome for one in measurement.judgements] == [outcome]


@pytest.mark.parametrize("writes", [False, True])
def test_the_compiled_trial_touches_what_its_source_does(writes):
    stamp, results = 2**40, []
    settings = kernels.CpuTrial(8, 0, 512, kernels.WRITE_BLOB, 512, 512, 1024, 256, writes, 0, 1)
    for run in (kernels.run_trial, kernels.run_trial.plain):
        memory, scratch = np.full(2048, 7), np.zeros(3, np.int64)
        run(
            settings,
            memory,
            np.array([520, 600, 512]) ^ stamp,
            stamp,
            scratch,
            np.zeros(3 * writes, np.int64),
        )
        results.append((memory.tolist(), scratch[2]))
    assert results[0] == results[1]
    assert (results[0][0][1032], results[0][1]) == (1032 if writes else 7, 65 * stamp)


def test_sidecar_names_no_host_user_or_path():
    device = measure(parse_protocol(QUICK))["device"]
    values = [*device.values(), *device["libraries"].values()]
    assert not {socket.gethostname(), getpass.getuser()} & set(map(str, values))
    assert str(Path.cwd()) not in json.dumps(device)


def test_a_512_kib_l2_within_the_allowed_cpus(system, monkeypatch):
    mine = min(os.sched_getaffinity(0))
    system({mine: "512K", mine + 1: "2048K"})
    pinned = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {mine})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: pinned.append(cpus))
    measurement = parse_measurement(measure(parse_protocol(QUICK)))
    assert (measurement.name, measurement.l2_bytes) == ("AMD EPYC 7763 64-Core Processor", 2**19)
    assert measurement.curves[0].blob_bytes == 2**18
    assert pinned == [{mine}, {mine}]


def test_among_unlike_cores_it_takes_one_with_the_sealed_size(system, monkeypatch):
    system({4: "512K", 5: "2048K"})
    pinned = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: pinned.append(cpus))
    assert measure(parse_protocol(QUICK | {"l2_bytes": 2**19}))["device"]["cpu"] == 4
    assert pinned == [{4}, {4, 5}]


def test_arm_without_a_cache_size_is_inconclusive(system):
    system(dict.fromkeys(os.sched_getaffinity(0)) | {0: None}, "CPU implementer\t: 0x41\nCPU part\t: 0xd0c")
    measurement = parse_measurement(measure(parse_protocol({})))
    assert measurement.name == "Arm implementer 0x41 part 0xd0c"
    assert (measurement.l2_bytes, measurement.curves) == (None, ())
    assert "size of the L2 cannot be found" in measurement.inconclusive


@pytest.mark.usefixtures("system")
def test_a_system_that_is_not_linux_is_inconclusive_with_exit_0(cli, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    run = cli("probe")
    assert run.code == 0
    assert "inconclusive: the size of the L2 cannot be found" in run.out


def test_a_blob_with_too_few_lines_is_inconclusive(system):
    system(dict.fromkeys(os.sched_getaffinity(0), "128K"))
    assert "256 lines or more" in measure(parse_protocol({"blobs": [0.1]}))["inconclusive"]


@pytest.mark.parametrize("sealed", [{"model": "AMD EPYC 7763"}, {"l2_bytes": 2**20}])
def test_another_cpu_is_refused(system, sealed):
    system(dict.fromkeys(os.sched_getaffinity(0), "512K"))
    with pytest.raises(InputError, match="the protocol is for"):
        measure(parse_protocol(sealed))
