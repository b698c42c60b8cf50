import getpass
import json
import os
import socket
from pathlib import Path

import pytest

from cachecliff import InputError
from cachecliff.probe import Protocol, measure
from cachecliff.probe.backends.cpu import campaign as cpu
from cachecliff.probe.measurement import parse_measurement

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


def test_real_campaign_sees_the_blob_evicted_or_says_why_not():
    allowed = os.sched_getaffinity(0)
    document = measure(Protocol.from_json(QUICK | {"repeats": 9}), "ab" * 32)
    measurement = parse_measurement(json.loads(json.dumps(document)))
    assert (measurement.evidence, measurement.seal) == ("measured", "ab" * 32)
    assert os.sched_getaffinity(0) == allowed
    if measurement.inconclusive:
        pytest.skip(f"this machine cannot be measured: {measurement.inconclusive}")
    survival = measurement.curves[0].sampled.absolute
    assert survival[0] > 0.5 > survival[-1]


def test_sidecar_names_no_host_user_or_path():
    device = measure(Protocol.from_json(QUICK))["device"]
    values = [*device.values(), *device["libraries"].values()]
    assert not {socket.gethostname(), getpass.getuser()} & set(map(str, values))
    assert str(Path.cwd()) not in json.dumps(device)


def test_a_512_kib_l2_within_the_allowed_cpus(system, monkeypatch):
    mine = min(os.sched_getaffinity(0))
    system({mine: "512K", mine + 1: "2048K"})
    pinned = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {mine})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: pinned.append(cpus))
    measurement = parse_measurement(measure(Protocol.from_json(QUICK)))
    assert (measurement.name, measurement.l2_bytes) == ("AMD EPYC 7763 64-Core Processor", 2**19)
    assert measurement.curves[0].blob_bytes == 2**18
    assert pinned == [{mine}, {mine}]


def test_among_unlike_cores_it_takes_one_with_the_sealed_size(system, monkeypatch):
    system({4: "512K", 5: "2048K"})
    pinned = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: pinned.append(cpus))
    assert measure(Protocol.from_json(QUICK | {"l2_bytes": 2**19}))["device"]["cpu"] == 4
    assert pinned == [{4}, {4, 5}]


def test_arm_without_a_cache_size_is_inconclusive(system):
    system(dict.fromkeys(os.sched_getaffinity(0)) | {0: None}, "CPU implementer\t: 0x41\nCPU part\t: 0xd0c")
    measurement = parse_measurement(measure(Protocol.from_json({})))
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
    assert "256 lines or more" in measure(Protocol.from_json({"blobs": [0.1]}))["inconclusive"]


@pytest.mark.parametrize("sealed", [{"model": "AMD EPYC 7763"}, {"l2_bytes": 2**20}])
def test_another_cpu_is_refused(system, sealed):
    system(dict.fromkeys(os.sched_getaffinity(0), "512K"))
    with pytest.raises(InputError, match="the protocol is for"):
        measure(Protocol.from_json(sealed))
