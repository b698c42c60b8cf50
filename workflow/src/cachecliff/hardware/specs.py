"""A GPU and the tiers of memory below it, from presets or from a user's own figures."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from cachecliff.errors import InputError
from cachecliff.presets import find_preset
from cachecliff.sections import Bandwidth, Bytes, Compute, Count, Price, Seconds, Section, Share

HBM_NAMES = ("hbm", "gpu", "vram")
STORAGE_WRITE_SHARE = 0.75
"""One published PCIe 4 drive writes 4.8 to 5.3 GB/s, and reads 6.2 to 6.9 GB/s (natoscott/benchmarks)."""
Arithmetic = Literal["16bit", "fp8", "fp4"]


class Gpu(Section):
    """Nominal figures of one GPU. Compute is dense, and links are in one direction."""

    name: str = "custom GPU"
    like: str | None = None
    """A preset that supplies the figures left out."""
    generation: str = ""
    """Selects the calibrated constants: ampere, ada, hopper, blackwell, blackwell-rtx or cdna3."""
    kernels: (
        Literal["a100", "l40s", "h100", "h200", "b200", "b300", "gb200", "gb300", "rtx-pro-6000"] | None
    ) = None
    """The measured GPU whose kernel curves it takes. Left out, it is one of its generation, or else the H100."""
    memory_bytes: Bytes = Field(alias="memory", gt=0)
    memory_bytes_per_s: Bandwidth = Field(alias="memory_bandwidth")
    flop_per_s_16bit: Compute = Field(alias="compute_16bit")
    flop_per_s_fp8: Compute | None = Field(None, alias="compute_fp8")
    flop_per_s_fp4: Compute | None = Field(None, alias="compute_fp4")
    gpu_link_bytes_per_s: Bandwidth = Field(alias="gpu_link")
    host_link_bytes_per_s: Bandwidth = Field(alias="host_link")
    domain_gpus: Count = Field(8, gt=0)
    """The GPUs that `gpu_link` joins."""
    network_bytes_per_s: Bandwidth = Field(50e9, alias="network")
    """To a GPU outside the domain. The default is one 400 Gb/s adapter."""

    def flop_per_s(self, arithmetic: Arithmetic) -> float:
        """The 16-bit rate stands in for units that the GPU lacks."""
        rates = {"fp8": self.flop_per_s_fp8, "fp4": self.flop_per_s_fp4}
        return rates.get(arithmetic) or self.flop_per_s_16bit

    @classmethod
    def _with_preset(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "like" not in fields:
            return fields
        key, _, figures = find_preset("gpu", str(fields["like"]))
        return figures | {"name": key if len(fields) == 1 else f"modified {key}"} | fields


class Tier(Section):
    """Memory below the GPU's own, as one replica sees it."""

    kind: str
    """ddr, lpddr, cxl or storage. Its preset supplies the figures left out."""
    capacity_bytes: Bytes = Field(alias="capacity")
    bandwidth_bytes_per_s: Bandwidth = Field(0.0, alias="bandwidth")
    """Nominal, in all."""
    write_bytes_per_s: Bandwidth | None = Field(None, alias="write_bandwidth")
    """Left out, memory writes as fast as it reads, and storage at `STORAGE_WRITE_SHARE` of that."""
    latency_s: Seconds = Field(0.0, alias="latency")
    """The device's own. The calibrated cost of starting a load is added."""
    efficiency: Share | None = Field(None, gt=0)
    """The share of the bandwidth that a load achieves. Left out, it is the calibrated one."""
    price_per_byte: Price | None = Field(None, alias="price")
    shared: bool = False
    """One pool for all replicas. Its capacity and bandwidth are then the whole fleet's."""

    @classmethod
    def _with_preset(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "kind" not in fields:
            return fields
        if str(fields["kind"]).strip().lower() in HBM_NAMES:
            raise InputError(
                "HBM is always the first tier and comes from the GPU. List only the tiers below it."
            )
        key, _, figures = find_preset("tier", str(fields["kind"]))
        return figures | fields | {"kind": key}


def find_gpu(name: str, folder: Path = Path()) -> Gpu:
    """A preset, or a YAML file of figures. A path is relative to `folder`."""
    if not name.lower().endswith((".yaml", ".yml")):
        return Gpu.parse({"like": name}, "")
    from cachecliff.documents import read_yaml

    path = folder / name
    return Gpu.parse({"name": path.stem} | read_yaml(path), str(path))


def tier_fields(text: str) -> dict[str, str]:
    """The keys of a tier from one flag: `nvme=8TB,bandwidth=7GB/s,shared`."""
    keyed = re.sub(r",\s*shared\s*(?=,|$)", ",shared=true", text, flags=re.IGNORECASE)
    first, *rest = re.split(r",\s*(?=[A-Za-z_]+\s*=)", keyed)
    kind, _, capacity = re.sub("[:=]", "=", first, count=1).partition("=")
    pairs = [("kind", kind), *([("capacity", capacity)] if capacity else [])]
    pairs += [
        (key.strip().lower(), value.strip()) for key, _, value in (part.partition("=") for part in rest)
    ]
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"--tier {text}: a key is given twice. Keep one.")
    return dict(pairs)
