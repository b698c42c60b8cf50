"""Everything that a program can lean on: flags, signatures, attributes of results and JSON keys.

Run this file under a release's own Python to record that release: python surface.py > 0.1.0.json
"""

import contextlib
import dataclasses
import inspect
import io
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import typer

import cachecliff
from cachecliff.cli import app, main

HERE = Path(__file__).parent
RESOURCES = HERE.parents[1] / "resources"
LOG, SCENARIO = RESOURCES / "examples/chat.jsonl", RESOURCES / "scenarios/chat.yaml"
SERVER = ("--model", "llama-3.1-8b", "--gpu", "h100")


def flags():
    commands = typer.main.get_command(app).commands
    return {
        f"{name} {flag}"
        for name, command in commands.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("-")
    } | set(commands)


def parameters():
    """Each parameter's position and keyword, and whether it can be left out."""
    found = set()
    for name in cachecliff.__all__:
        found.add(name)
        if inspect.isfunction(function := getattr(cachecliff, name)):
            for index, one in enumerate(inspect.signature(function).parameters.values()):
                found.add(f"{name}({one.name})")
                if one.kind is one.POSITIONAL_OR_KEYWORD:
                    found.add(f"{name}({one.name} at {index})")
                if one.default is not one.empty:
                    found.add(f"{name}({one.name} is optional)")
    return found


def _attributes(value, place):
    if isinstance(value, tuple | list):
        for item in value[:3]:
            yield from _attributes(item, f"{place}[]")
    elif type(value).__module__.startswith("cachecliff") and not isinstance(value, str):
        held = (
            [one.name for one in dataclasses.fields(value)]
            if dataclasses.is_dataclass(value)
            else vars(value)
        )
        own = [name for kind in type(value).__mro__ if "cachecliff" in kind.__module__ for name in vars(kind)]
        for name in {*held, *own}:
            if not name.startswith(("_", "model_")):
                yield f"{place}.{name}"
                if name in held or name == "variants":
                    yield from _attributes(getattr(value, name), f"{place}.{name}")


def attributes(scratch):
    trace, scenario = cachecliff.read_trace(LOG), cachecliff.load_scenario(SCENARIO)
    results = {
        "trace": trace,
        "scenario": scenario,
        "headroom": cachecliff.headroom(trace),
        "convert": cachecliff.convert(LOG, scratch / "converted", key=b"k" * 32),
        "ttft": cachecliff.predict_ttft("llama-3.1-8b", "h100", 3000, cached_tokens=2000, tier="ddr"),
        "size": cachecliff.size(scenario),
        "size of a log": cachecliff.size(scenario, trace),
    }
    return {name for place, result in results.items() for name in _attributes(result, place)}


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
    zipfile.ZipFile(HERE / "0.1.0.zip").extractall(scratch)
    run = ("--dir", scratch, "--name", "published")
    commands = {
        "headroom": ("headroom", LOG, "--tier-tokens", 100_000),
        "ttft": ("ttft", *SERVER, "--prompt-tokens", 3000, "--cached-tokens", 2000, "--tier", "ddr"),
        "size": ("size", SCENARIO),
        "size of a log": ("size", "--trace", LOG, *SERVER),
        "calibrate": ("calibrate", RESOURCES / "ttft-measurements.csv"),
        "status": ("status", *run),
        "verify": ("verify", *run),
        "explain": ("explain", "headroom.mooncake.headroom", *run),
    }
    return {key for name, arguments in commands.items() for key in _keys(_printed(arguments), name)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = {
            "flags": flags(),
            "parameters": parameters(),
            "attributes": attributes(Path(folder)),
            "json_keys": json_keys(Path(folder)),
        }
    print(json.dumps({part: sorted(names) for part, names in found.items()}, indent=0))
