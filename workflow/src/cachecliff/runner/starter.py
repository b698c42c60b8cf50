"""Start a user's own study."""

from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.files import write_whole
from cachecliff.runner.home import HOME

_IGNORED = b"/.snakemake/\n/logs/\n/work/\n"


def start_study(folder: Path) -> list[Path]:
    """Write a config and the inputs that people most often edit. An existing file is never replaced."""
    if (config := folder / "config" / "config.yaml").exists():
        raise InputError(
            f"{config}: this folder already holds a study. Edit that file, or pick another folder."
        )
    editable = [HOME / "resources" / "anchors.csv", *sorted((HOME / "resources" / "scenarios").iterdir())]
    files = {
        config: (HOME / "config" / "starter.yaml").read_bytes(),
        folder / "config" / "README.md": (HOME / "config" / "README.md").read_bytes(),
        folder / ".gitignore": _IGNORED,
        **{folder / path.relative_to(HOME): path.read_bytes() for path in editable},
    }
    new = [path for path in files if not path.exists()]
    for path in new:
        write_whole(path, files[path])
    return new
