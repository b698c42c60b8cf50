"""Configs that keep a few entries of the default study, whatever else it comes to hold."""

from cachecliff.documents import read_yaml
from cachecliff.runner.config import merged
from cachecliff.runner.home import HOME

SHORT_CPU = {"blobs": [0.5], "levels": [0, 1, 2], "repeats": 5, "tries": 1}


def only(*kept, **added):
    """Overrides that drop every test, campaign, trace and scenario but those of these ids, then add more."""
    config = {}
    for part, section in read_yaml(HOME / "config" / "config.yaml").items():
        lists = {
            key: entries
            for key, entries in section.items()
            if isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())
        }
        used = part in added or any(name in entries for entries in lists.values() for name in kept)
        dropped = {key: dict.fromkeys(sorted(entries.keys() - set(kept))) for key, entries in lists.items()}
        config[part] = dropped if used else None
    return merged(config, added)


def split_log(folder, parts):
    """The example log as several files, with conversations that cross them."""
    rows = (HOME / "resources/examples/chat.jsonl").read_text().splitlines(keepends=True)
    folder.mkdir(parents=True)
    files = [folder / f"day-{part}.jsonl" for part in range(parts)]
    for part, file in enumerate(files):
        file.write_text("".join(rows[len(rows) * part // parts : len(rows) * (part + 1) // parts]))
    return files
