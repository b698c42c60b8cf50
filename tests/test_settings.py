from dataclasses import dataclass

import pytest

from cachecliff import InputError, settings
from cachecliff.cli._flags import Flags, keys_in
from cachecliff.settings import count, seconds, setting, switch, word


@dataclass(frozen=True)
class Kettle:
    cups: int = setting(2, count, "Cups.", within=(1, 5000))
    brew_s: float | None = setting(None, seconds, "How long.", key="brew")
    leaf: str = setting("green-tea", word, "Which.", choices=("green-tea", "black-tea"))
    lid: bool = setting(True, switch, "Whether it is on.")
    extras: tuple = setting((), tuple, "What else.", flag="--extra", repeated=True)

    def __post_init__(self):
        settings.check(self)


def test_one_line_gives_the_keyword_and_the_flag():
    keys = {"cups": "2k", "brew": 90.0, "leaf": "Black_Tea", "lid": False, "extras": ["milk", "honey"]}
    words = settings.as_flags(keys, Kettle)
    assert " ".join(words) == "--cups 2k --brew 90s --leaf Black_Tea --no-lid --extra milk --extra honey"
    built = Kettle(2000, 90.0, "black-tea", False, ("milk", "honey"))
    assert settings.build(Kettle, keys) == settings.build(Kettle, keys_in(words, Flags(Kettle))) == built


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"cups": -1}, "--cups must be from 1 to 5,000, not -1"),
        ({"cups": "5,5k"}, "--cups: '5,5k' has a decimal comma"),
        ({"brew": "90"}, "--brew: '90' has no unit"),
        ({"leaf": "greentea"}, "Did you mean 'green-tea'"),
        ({"lid": "maybe"}, "neither true nor false"),
        ({"cup": 1}, "Did you mean 'cups'"),
    ],
)
def test_a_bad_value_names_its_flag(keys, said):
    with pytest.raises(InputError, match=said):
        settings.refuse_unknown(keys, Kettle)
        settings.build(Kettle, keys)
