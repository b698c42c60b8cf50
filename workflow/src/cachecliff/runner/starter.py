"""Start a user's own study."""

from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.files import write_whole
from cachecliff.runner.home import HOME

_FOR_GIT = {
    ".gitignore": ["/.snakemake/", "/logs/", "/work/"],
    # Receipts name these files by digest, so git must not convert their line endings.
    ".gitattributes": [f"/{folder}/** -text" for folder in ("config", "receipts", "resources", "results")],
}


def start_study(folder: Path) -> list[Path]:
    """Write a config and the inputs that people most often edit. Git's files are added to, and no file is replaced."""
    if (config := folder / "config" / "config.yaml").exists():
        raise InputError(
            f"{config}: this folder already holds a study. Edit that file, or pick another folder."
        )
    editable = [HOME / "resources" / "anchors.csv", *sorted((HOME / "resources" / "scenarios").iterdir())]
    files = {
        config: (HOME / "config" / "starter.yaml").read_bytes(),
        folder / "config" / "README.md": (HOME / "config" / "README.md").read_bytes(),
        **{folder / path.relative_to(HOME): path.read_bytes() for path in editable},
    }
    files = {path: data for path, data in files.items() if not path.exists()}
    for name, lines in _FOR_GIT.items():
        own = path.read_bytes() if (path := folder / name).exists() else b""
        if lacking := [line for line in map(str.encode, lines) if line not in own.splitlines()]:
            files[path] = b"\n".join([*filter(None, [own.rstrip(b"\n")]), *lacking, b""])
    for path, data in files.items():
        write_whole(path, data)
    return list(files)
