"""The kernels' machine code, built by NVRTC and read back with NVIDIA's disassembler. No GPU is needed."""

import re
import subprocess
from functools import cache
from importlib.metadata import PackageNotFoundError, files
from importlib.util import find_spec
from typing import NamedTuple

import pytest

from cachecliff import CachecliffError

TARGETS = ("8.0", "8.9", "9.0")
TIMING = ("sample", "conflict")


class Instruction(NamedTuple):
    text: str
    # A load sets one of six scoreboards, and a later instruction's mask says which of them it waits for.
    sets: int
    waits_for: int


@pytest.fixture(scope="module")
def gpu_driver(unavailable):
    if not find_spec("cuda"):
        unavailable("needs the cuda extra")
    from cachecliff.probe.cuda import driver as gpu_driver

    return gpu_driver


@pytest.fixture(scope="module")
def machine_code(gpu_driver, unavailable, tmp_path_factory):
    try:
        nvdisasm = next(file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    except PackageNotFoundError:
        unavailable("needs nvidia-cuda-nvdisasm")
    cubin, whole_source = tmp_path_factory.mktemp("cubin") / "kernels.cubin", gpu_driver.kernel_source()

    @cache
    def build(target, source=whole_source):
        cubin.write_bytes(gpu_driver.compile_cubin(source, target))
        listing = subprocess.check_output([nvdisasm, "-c", "-hex", cubin], text=True)
        assert f"sm_{target.replace('.', '')}" in listing
        _, *sections = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
        return dict(zip(sections[::2], map(instructions, sections[1::2]), strict=True))

    return build


def instructions(section):
    found = re.findall(r"/\*\w{4}\*/\s+(.+?)\s*;\s+/\* 0x\w+ \*/\s+/\* (0x\w+) \*/", section)
    return [Instruction(text, int(high, 16) >> 46 & 7, int(high, 16) >> 52 & 63) for text, high in found]


def is_waited_for(code):
    """Whether the stretch holds one L2 load, and then an instruction that stalls until its value is back."""
    loads = [index for index, one in enumerate(code) if one.text.startswith("LDG")]
    if len(loads) != 1 or "STRONG.GPU" not in code[loads[0]].text:
        return False
    load = code[loads[0]]
    register = load.text.split()[1].rstrip(",")
    return any(
        one.text.startswith("STS") and one.text.endswith(register) and one.waits_for >> load.sets & 1
        for one in code[loads[0] :]
    )


def clock_readings(code):
    return [index for index, one in enumerate(code) if "SR_CLOCKLO" in one.text]


@pytest.mark.parametrize("kernel", TIMING)
@pytest.mark.parametrize("target", TARGETS)
def test_timed_load_is_waited_for(machine_code, target, kernel):
    code = machine_code(target)[kernel]
    first, second = clock_readings(code)
    assert is_waited_for(code[first:second])
    assert not any(one.text.startswith(("STG", "BRA")) for one in code[first:second])


@pytest.mark.parametrize("kernel", TIMING)
@pytest.mark.parametrize("target", TARGETS)
def test_page_is_touched_and_waited_for_before_the_clock_starts(machine_code, target, kernel):
    code = machine_code(target)[kernel]
    masking = next(index for index, one in enumerate(code) if "0xffe00000" in one.text)
    assert is_waited_for(code[masking : clock_readings(code)[0]])


def test_the_check_fails_without_the_store_between_the_clocks(machine_code, gpu_driver):
    source = gpu_driver.kernel_source().replace(b"sink = word_at(address);", b"u32 late = word_at(address);")
    code = machine_code("8.9", source.replace(b"return stopped", b"sink = late; return stopped"))["sample"]
    first, second = clock_readings(code)
    assert any(one.text.startswith("LDG") for one in code[first:second])
    assert not is_waited_for(code[first:second])


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_keeps_its_memory_traffic(machine_code, gpu_driver, target):
    kernels = machine_code(target)
    assert set(kernels) == set(gpu_driver.KERNELS)

    def accesses(kernel):
        return [word for one in kernels[kernel] for word in re.findall(r"\b(?:LD|ST)[GL]\S*", one.text)]

    for reader in ("pollute", "consume"):
        assert set(accesses(reader)) == {"LDG.E.128.STRONG.GPU"}
        assert len(accesses(reader)) >= 5
    assert set(accesses("pollute_shared")) == set(accesses("pollute_evict_first")) == {"LDG.E.128.STRONG.GPU"}
    assert set(accesses("produce")) == set(accesses("scatter")) == {"STG.E.128"}
    # Eight at a time from the span, its remainder, the list, the page and the timed line.
    assert accesses("conflict").count("LDG.E.STRONG.GPU") >= 12
    assert accesses("spin") == []


def test_only_the_evict_first_reads_carry_a_policy_of_their_own(machine_code):
    """0x12F0000000000000 is CUTLASS's constant for evict-first. Other loads take the launch's, with its window."""
    kernels = {name: "\n".join(one.text for one in code) for name, code in machine_code("8.9").items()}
    assert [name for name, text in kernels.items() if "desc[" in text] == ["pollute_evict_first"]
    assert re.search(r"0x12f00000\nLDG\S* R\d+, desc\[", kernels["pollute_evict_first"])


def test_a_card_older_than_the_set_aside_still_builds(gpu_driver):
    assert gpu_driver.compile_cubin(gpu_driver.kernel_source(), "7.5").startswith(b"\x7fELF")


def test_a_gpu_that_nvrtc_does_not_know_is_a_clear_error(gpu_driver):
    with pytest.raises(CachecliffError, match=r"cannot build the kernels for sm_35.*architecture"):
        gpu_driver.compile_cubin(gpu_driver.kernel_source(), "3.5")
