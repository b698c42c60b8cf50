"""The README and the docs: their commands run, their links lead somewhere, their figures are the published ones."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cachecliff.cli import COMMANDS
from cachecliff.files import read_json
from cachecliff.runner.home import HOME

PAGES = [HOME / "README.md", HOME / "config" / "README.md", *sorted((HOME / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "(?:sh|python)")], ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path):
    """`sh` and `python` blocks run here. `console` blocks need a GPU, a cluster, a key or the reader's own file."""
    for folder in ("config", "resources", "results/published", "receipts/published"):
        shutil.copytree(HOME / folder, tmp_path / folder)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, shell in (("sh", ["bash", "-euo", "pipefail"]), ("python", [sys.executable])):
        script = "\n".join(blocks(page, language))
        done = subprocess.run(
            [*shell, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_targets_and_flags_exist(page, cli):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    shown = "\n".join(blocks(page, "console")).replace("\\\n", " ")
    for target in re.findall(r"^(?:\$ )?make (\w+)", shown, re.M):
        assert f"\n{target}:" in (HOME / "Makefile").read_text()
    for command, rest in re.findall(r"(?:^|[ /])cachecliff ([a-z]+)([^#|\n]*)", shown, re.M):
        known = cli(command, "--help")
        assert known.code == 0, command
        assert set(re.findall(r"--[a-z-]+", rest.split(" -- ")[0])) <= set(
            re.findall(r"--[a-z-]+", known.out)
        )


def test_the_readmes_figures_are_the_published_claims():
    claims = {claim["id"]: claim for claim in read_json(HOME / "results" / "published" / "claims.json")}
    rows = [
        row.split("|")[2:6]
        for row in PAGES[0].read_text().splitlines()
        if re.search(r"\| `\w+\.[\w.]+` \|$", row)
    ]
    assert len(rows) >= 6
    for published, ours, evidence, name in rows:
        claim = claims[name.strip(" `")]
        figure = re.search(r"\d+\.(\d+)", ours)
        assert round(claim["reproduced"], len(figure[1])) == float(figure[0]), name
        assert evidence.strip() == claim["evidence"]
        assert [float(n) for n in re.findall(r"[\d.]+", published)] == [claim["published"]] * (
            claim["published"] is not None
        )


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example(cli, command):
    assert re.search(rf"^ +cachecliff {command}\b", cli(command, "--help").out, re.M)


def test_the_list_of_commands_cuts_no_summary_short(cli):
    listed = cli("--help").out.partition("Understand a request log:")[2]
    assert all(f"\n  {command} " in listed for command in COMMANDS) and "..." not in listed


def test_help_loads_no_heavy_library():
    script = "import sys, cachecliff.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"numpy", "pandas", "numba", "pyarrow", "snakemake", "matplotlib", "pydantic", "yaml"} & set(
        loaded
    )
