import shutil
import subprocess
import sys
import tomllib

import yaml

from cachecliff.runner.home import HOME


def check(root):
    return subprocess.run(
        [sys.executable, root / "envs" / "sync.py", "--check"], capture_output=True, text=True
    )


def test_the_environments_match_the_lock():
    done = check(HOME)
    assert done.returncode == 0, done.stderr
    lock = {f"{p['name']}=={p['version']}" for p in tomllib.loads((HOME / "uv.lock").read_text())["package"]}
    for name, needed in {"analysis": "lmfit", "gpu": "cuda-bindings"}.items():
        pins = yaml.safe_load((HOME / "envs" / f"{name}.yaml").read_text())["dependencies"][-1]["pip"]
        assert set(pins) <= lock
        assert {needed, "submitit", "cloudpickle"} <= {pin.partition("==")[0] for pin in pins}


def test_the_check_notices_a_changed_lock(tmp_path):
    shutil.copytree(HOME / "envs", tmp_path / "envs")
    lock = (
        (HOME / "uv.lock").read_text().replace('name = "lmfit"\nversion = "', 'name = "lmfit"\nversion = "9')
    )
    (tmp_path / "uv.lock").write_text(lock)
    done = check(tmp_path)
    assert done.returncode == 1
    assert "envs/analysis.yaml does not match" in done.stderr


def test_the_measuring_step_needs_only_the_gpu_environment():
    code = (
        "import sys, cachecliff.runner.step, cachecliff.studies.residency.campaigns;"
        "from importlib.metadata import packages_distributions as owners;"
        "print(*{name for module, names in owners().items() if module in sys.modules for name in names})"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    pins = yaml.safe_load((HOME / "envs" / "gpu.yaml").read_text())["dependencies"][-1]["pip"]
    # setuptools' start-up hook loads in every process.
    needed = set(loaded.lower().split()) - {"cachecliff", "setuptools"}
    assert "numpy" in needed
    assert needed <= {pin.partition("==")[0] for pin in pins}
