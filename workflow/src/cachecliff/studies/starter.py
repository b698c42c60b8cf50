"""Start a user's own study from their log and their plan."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from cachecliff.errors import InputError
from cachecliff.files import write_whole
from cachecliff.planning.fleet.question import Question
from cachecliff.records import Json
from cachecliff.runner.home import HOME
from cachecliff.runner.places import FILE_KEYS
from cachecliff.runner.sources import EXAMPLE_LOG
from cachecliff.settings import Keys
from cachecliff.traces.files.streams import STANDARD_INPUT, list_files
from cachecliff.traces.options import ReadOptions

_EXAMPLE_PLAN = {
    "model": "llama-3.1-8b",
    "gpus": ["h100=2.50/h"],
    "target_p99": "2 s",
    "target_tpot": "50 ms",
}
_HEAD = """\
# Your study. README.md, beside this file, describes the keys. Paths start from the study's folder.
# Keep request logs outside logs/, which the run writes to. The receipts take their names and digests, and no content.
# `publications: true` adds our checks of three publications.

"""
_FOR_GIT = {
    ".gitignore": ["/.snakemake/", "/logs/", "/work/"],
    # Receipts name these files by digest, so git must not convert their line endings.
    ".gitattributes": [f"/{folder}/** -text" for folder in ("config", "receipts", "resources", "results")],
}


def _from_study(name: Any, folder: Path) -> Any:
    """A file that was named from here, as the study's config must name it."""
    if not Path(name).exists():
        return name
    path, root = Path(os.path.abspath(name)), Path(os.path.abspath(folder))  # noqa: PTH100
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _config(folder: Path, logs: Sequence[Path], keys: Keys, reading: Keys) -> Json:
    if STANDARD_INPUT in logs:
        raise InputError("a study reads its log on every run, so that cannot be standard input. Name a file.")
    if logs:
        list_files(logs)
    for log in (log for log in logs if (folder / "logs").resolve().is_relative_to(log.resolve())):
        raise InputError(f"{log}: the study would write its own files in this folder. Start it elsewhere.")
    options = ReadOptions.of(**reading)
    read = {key: getattr(options, key) for key in reading}
    read |= {"tokenizer": _from_study(options.tokenizer, folder)} if options.tokenizer else {}
    entry: Json = {
        "title": "Our traffic" if logs else "An example log",
        "logs": [_from_study(log, folder) for log in logs] or [EXAMPLE_LOG],
    }
    if logs and not keys:
        return {"headroom": {"traces": {"mine": entry | read}}}
    asked: Json = dict(keys) or _EXAMPLE_PLAN.copy()
    Question.of(dict.fromkeys(("model", "gpus", "target_p99")) | asked)
    asked |= {key: _from_study(asked[key], folder) for key in asked.keys() & set(FILE_KEYS)}
    offers = (offer.rpartition("=") for offer in asked["gpus"])
    asked["gpus"] = [f"{_from_study(name.strip(), folder)}={price}" for name, _, price in offers]
    entry |= ({"read": read} if read else {}) | ({} if keys else {"assumed_prices": True})
    return {"tiers": {"plans": {"mine": entry | {"with": asked}}}}


def start_study(
    folder: Path, logs: Sequence[Path], keys: Keys, reading: Keys, publications: bool
) -> list[Path]:
    """`keys` are those of `plan`. Git's files are added to, and no file is replaced."""
    if (config := folder / "config" / "config.yaml").exists():
        raise InputError(
            f"{config}: this folder already holds a study. Edit that file, or pick another folder."
        )
    study = {"publications": publications} | _config(folder, logs, keys, reading)
    editable = [HOME / "resources" / "anchors.csv", *sorted((HOME / "resources" / "scenarios").iterdir())]
    copies = [HOME / "config" / "README.md", *(editable if publications else ())]
    files = {
        config: (_HEAD + yaml.safe_dump(study, sort_keys=False, allow_unicode=True)).encode(),
        **{folder / path.relative_to(HOME): path.read_bytes() for path in copies},
    }
    files = {path: data for path, data in files.items() if not path.exists()}
    for name, lines in _FOR_GIT.items():
        own = path.read_bytes() if (path := folder / name).exists() else b""
        if lacking := [line for line in map(str.encode, lines) if line not in own.splitlines()]:
            files[path] = b"\n".join([*filter(None, [own.rstrip(b"\n")]), *lacking, b""])
    for path, data in files.items():
        write_whole(path, data)
    return list(files)
