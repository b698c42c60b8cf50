"""Write the conda environments from uv.lock: `python envs/sync.py`. With --check, only say if they are stale.

Conda supplies Python, and pip the very releases that the lock pins, so both ways of running use the same code.
"""

import argparse
import sys
import tomllib
from pathlib import Path

from packaging.markers import Marker

PYTHON = "3.12"
PLATFORM = {
    "python_version": PYTHON,
    "python_full_version": f"{PYTHON}.0",
    "implementation_name": "cpython",
    "platform_python_implementation": "CPython",
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
}
# Snakemake stays outside the environments that it makes.
OUTSIDE = {"snakemake", "snakemake-executor-plugin-slurm", "snakemake-interface-logger-plugins"}
# What the measuring step and its job import, apart from the cuda extra.
MEASURING = {"filelock", "numpy", "pyyaml", "submitit"}


def pins(packages: list[dict], wanted: list[dict]) -> list[str]:
    """The wanted dependencies and all that they need."""
    found, pending = {}, list(wanted)
    while pending:
        need = pending.pop()
        if "marker" in need and not Marker(need["marker"]).evaluate(PLATFORM):
            continue
        # The lock gives a version here only when it holds several of that name.
        (package,) = (
            p
            for p in packages
            if p["name"] == need["name"] and p["version"] == need.get("version", p["version"])
        )
        if (key := (need["name"], *need.get("extra", []))) not in found:
            found[key] = f"{package['name']}=={package['version']}"
            pending += package.get("dependencies", [])
            for extra in need.get("extra", []):
                pending += package["optional-dependencies"][extra]
    return sorted(set(found.values()))


def environments(lock: Path) -> dict[str, str]:
    packages = tomllib.loads(lock.read_text())["package"]
    project = next(package for package in packages if package["name"] == "cachecliff")
    needs = project["dependencies"]
    wanted = {
        "analysis.yaml": [need for need in needs if need["name"] not in OUTSIDE],
        "gpu.yaml": [need for need in needs if need["name"] in MEASURING]
        + project["optional-dependencies"]["cuda"],
    }
    head = (
        "# Written from uv.lock by `python envs/sync.py`.\n"
        f"channels: [conda-forge]\ndependencies:\n  - python={PYTHON}\n  - pip\n  - pip:\n"
    )
    return {
        name: head + "".join(f"      - {pin}\n" for pin in pins(packages, wanted[name])) for name in wanted
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit 1 if a file differs from the lock")
    check, folder = parser.parse_args().check, Path(__file__).parent
    status = 0
    for name, text in environments(folder.parent / "uv.lock").items():
        if not check:
            (folder / name).write_text(text)
        elif not (folder / name).exists() or (folder / name).read_text() != text:
            print(f"envs/{name} does not match uv.lock. Run `python envs/sync.py`.", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
