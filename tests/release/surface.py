"""What a script can lean on: the flags in a release's help, and the JSON keys that its manual names.

Run this under a release's own Python to record that release: python surface.py ITS_CHECKOUT > 4685306.json
It goes by words, so drop a key whose name the manual uses only for something else.
"""

import contextlib
import io
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import typer

from cachecliff.cli import COMMANDS, app, main

HERE = Path(__file__).parent
RESOURCES = HERE.parents[1] / "resources"
LOG, SCENARIO = RESOURCES / "examples/chat.jsonl", RESOURCES / "scenarios/chat.yaml"
SERVER = ("--model", "llama-3.1-8b", "--gpu", "h100")


def flags():
    group = typer.main.get_command(app)
    return set(COMMANDS) | {
        f"{name} {flag}"
        for name in COMMANDS
        for option in group.get_command(None, name).params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("-")
    }


def _keys(value, place):
    for key, child in value.items() if isinstance(value, dict) else ():
        yield f"{place}.{key}"
        yield from _keys(child, f"{place}.{key}")
    for child in value if isinstance(value, list) else ():
        yield from _keys(child, f"{place}[]")


def _printed(arguments):
    usual, sys.argv = sys.argv, ["cachecliff", *map(str, arguments), "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main()
    sys.argv = usual
    return json.loads(out.getvalue())


def json_keys(scratch):
    zipfile.ZipFile(HERE / "4685306.zip").extractall(scratch)
    run = ("--dir", scratch, "--name", "published")
    # Either tier meets the target alone, so that `alternatives` has an entry.
    tiers = ("--tier=ddr=256GB,price=4/GB", "--tier=storage=2TB,bandwidth=28GB/s,efficiency=80%,price=100/TB")
    commands = {
        "headroom": ("headroom", LOG, "--tier-tokens", 100_000),
        "ttft": ("ttft", *SERVER, "--prompt-tokens", 3000, "--cached-tokens", 2000, "--tier", "ddr"),
        "size": ("size", SCENARIO, *tiers),
        "size of a log": ("size", "--trace", LOG, *SERVER),
        "diagnose": ("diagnose", LOG, "--gpu-tokens", 100_000),
        "simulate": ("simulate", LOG, *SERVER, "--tier", "ddr=64GB"),
        "plan": ("plan", LOG, *SERVER[:3], "h100=2/h", "--tp", 1, "--target-p99", "5s"),
        "calibrate": ("calibrate", RESOURCES / "ttft-measurements.csv"),
        "status": ("status", *run),
        "verify": ("verify", *run),
        "explain": ("explain", "headroom.mooncake.headroom", *run),
    }
    return {key for name, arguments in commands.items() for key in _keys(_printed(arguments), name)}


if __name__ == "__main__":
    manual = "".join(page.read_text() for page in Path(sys.argv[1]).glob("docs/*.md"))
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    with tempfile.TemporaryDirectory() as folder:
        keys = {key for key in json_keys(Path(folder)) if named >= set(re.findall(r"\.(\w+)", key))}
    print(json.dumps({"flags": sorted(flags()), "json_keys": sorted(keys)}, indent=0))
