"""An output that the user names never costs them a file."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cachecliff import InputError
from cachecliff.files import EXPORTED_LOG, PAGE, claim_output
from cachecliff.runner.home import HOME

LOG = HOME / "resources/examples/chat.jsonl"
SERVER = "--model llama-3.1-8b --gpu h100"
OLD, NEW = ("<!doctype html>\n<title>Old · cachecliff</title>".encode(), b"new")
# Each ends in the flag whose value the user forgot, so that it takes the first of the files.
COMMANDS = {
    "headroom --report": LOG,
    "diagnose --report": LOG,
    "convert -o": LOG,
    f"simulate {SERVER} --requests 20 --report": LOG,
    f"simulate {SERVER} --requests 20 --per-request": LOG,
    "calibrate -o": HOME / "resources/ttft-measurements.csv",
    f"size {SERVER} --trace b.jsonl --report": LOG,
    "plan --model llama-3.1-8b --gpu h100=2/h --target-p99 9s --requests 20 --report": LOG,
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, inputs=(), force=False):
    claim_output(Path(path), PAGE, inputs, force).write(NEW)


@pytest.mark.parametrize(("command", "source"), COMMANDS.items())
def test_a_forgotten_name_replaces_no_file(cli, command, source):
    first, second = (shutil.copy(source, name + source.suffix) for name in "ab")
    done = cli(*command.split(), first, second)
    assert (done.code, f"{first}: exists and is no" in done.err, "--force" in done.err) == (2, True, True)
    assert "is also an input" in cli(*command.split(), second, second, "--force").err
    assert Path(first).read_bytes() == Path(second).read_bytes() == source.read_bytes()


@pytest.mark.parametrize(("command", "source"), list(COMMANDS.items())[:6])
def test_a_command_replaces_its_own_output(cli, command, source):
    Path("out").write_text("mine")
    assert cli(*command.split(), "out", source, "--force").code == 0
    assert Path("out").read_bytes() != b"mine"
    assert cli(*command.split(), "out", source).code == 0


@pytest.mark.parametrize("name", ["log", "logs", "linked", "logs/../log"])
def test_force_never_replaces_an_input(name):
    Path("logs").mkdir()
    Path("logs/a").write_text("row")
    Path("log").hardlink_to("logs/a")
    Path("linked").symlink_to("logs")
    with pytest.raises(InputError, match="is also an input"):
        write("logs/a", [None, "llama-3.1-8b", name], force=True)


def test_an_earlier_page_among_the_logs_and_an_empty_file_are_replaced():
    Path("page").write_bytes(OLD)
    Path("empty").touch()
    write("page", [Path()])
    write("empty")
    assert Path("page").read_bytes() == Path("empty").read_bytes() == NEW


def test_an_exported_log_cannot_be_told_from_the_users_own():
    with pytest.raises(InputError, match="may be your own"):
        claim_output(LOG, EXPORTED_LOG, [], force=False)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_the_mode_and_the_link_stay(link):
    Path("page").write_bytes(OLD)
    Path("page").chmod(0o640)
    link(Path("link"), "page")
    write("link")
    assert (Path("page").read_bytes(), stat.S_IMODE(Path("page").stat().st_mode)) == (NEW, 0o640)
    assert Path("link").samefile("page")


def test_a_read_only_file_needs_force():
    Path("page").write_bytes(OLD)
    Path("page").chmod(0o444)
    with pytest.raises(InputError, match="is read-only"):
        write("page")
    write("page", force=True)
    assert Path("page").read_bytes() == NEW


def test_a_pipe_is_written_through():
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(Path("pipe").read_bytes)
        write("pipe")
    assert (read.result(), Path("pipe").is_fifo()) == (NEW, True)


def test_redirected_streams_are_known():
    code = (
        "import sys, pathlib; from cachecliff.files import *; print('first', flush=True); "
        "claim_output(pathlib.Path(sys.argv[1]), PAGE, ['-'], True).write(b'page '); print('last')"
    )
    with Path("out").open("wb") as out:
        subprocess.run([sys.executable, "-c", code, "/dev/stdout"], stdout=out, check=True)
    with Path("out").open("rb") as out:
        done = subprocess.run([sys.executable, "-c", code, "out"], stdin=out, capture_output=True)
    assert (Path("out").read_text(), b"is also an input" in done.stderr) == ("first\npage last\n", True)


def test_a_failure_or_a_file_that_came_meanwhile_loses_nothing():
    output = claim_output(Path("page"), PAGE, [], force=False)
    Path("page").write_text("mine")
    with pytest.raises(InputError, match="is no page"):
        output.write(NEW)
    Path("page").write_bytes(OLD)
    with pytest.raises(ZeroDivisionError), output.writing() as partial:
        partial.write_text(str(1 / 0))
    assert [path.read_bytes() for path in Path().iterdir()] == [OLD]
