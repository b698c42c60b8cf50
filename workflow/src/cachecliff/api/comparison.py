"""`compare`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from cachecliff import settings
from cachecliff.api.logs import Log, read_log, without_reading
from cachecliff.api.simulation import Simulation
from cachecliff.calibration.ranges import Change
from cachecliff.errors import InputError, naming
from cachecliff.planning import deploy
from cachecliff.planning.changes import Comparer, Side, merged
from cachecliff.planning.commands import log_arguments, shared_document
from cachecliff.planning.goal import Goal
from cachecliff.records import document
from cachecliff.report.comparison import text
from cachecliff.report.load import load_line
from cachecliff.settings import Keys
from cachecliff.simulator.layout import layout_of
from cachecliff.simulator.spec import SERVERS, Load, deployment_of

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Comparison", "compare"]
MOST_OPTIONS = 32


@dataclass(frozen=True, eq=False)
class Compared:
    """One deployment. `flags` are all of its flags for `simulate`, and `changed` those that differ from the base's."""

    lever: str
    """What was changed, such as `router`. It is `together` for several changes, and `given` for one of `vs`."""
    flags: list[str]
    changed: list[str]
    change: dict[str, Change] | None
    """Against the base, for each key of the range."""
    users_held: float | None
    """As a multiple of the load's. It is 0 if a quarter are too many, and None if the load is one burst."""
    misses: tuple[str, ...] | None
    """Of `memory`, `overloaded`, `ttft` and `tpot`. None if no target was given."""
    simulate: list[str]
    settings: tuple[str, ...]
    simulation: Simulation

    @classmethod
    def of(cls, side: Side, log: Sequence[str]) -> "Compared":
        flags, run = settings.as_flags(side.keys, *SERVERS, Load), side.ranged.run
        changed = settings.as_flags(side.changed, *SERVERS, Load)
        model, lines = str(side.keys.get("model")), list[str]()
        if run.deployment.server:
            lines = deploy.settings(run.deployment, run.workload, model)
        command, simulation = ["simulate", *log, *flags], Simulation.of(side.ranged)
        return cls(
            side.lever,
            flags,
            changed,
            side.change,
            side.users_held,
            side.misses,
            command,
            tuple(lines),
            simulation,
        )

    def as_dict(self) -> dict[str, Any]:
        change = {key: asdict(one) for key, one in self.change.items()} if self.change else None
        fields = vars(self) | {"change": change} | self.simulation.as_dict()
        return {key: value for key, value in fields.items() if key not in ("simulation", "format", "version")}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """A fleet as it is, and its options, best first. docs/planning.md explains each field."""

    base: Compared
    options: tuple[Compared, ...]
    goal: Goal
    """What `users_held` is held to. With no target given, it is a little above the base's own times."""

    @property
    def answer(self) -> tuple[str, ...]:
        return text.answer_in_words(self)

    @property
    def load_line(self) -> str:
        return load_line(self.base.simulation.run)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints. Its commands hold no absolute path."""
        sides = {"base": self.base.as_dict(), "options": [one.as_dict() for one in self.options]}
        return document("comparison", answer=self.answer, goal=asdict(self.goal), **shared_document(sides))

    def to_frame(self) -> "pd.DataFrame":
        """The base, and then each option."""
        import pandas as pd

        return pd.json_normalize([one.as_dict() for one in (self.base, *self.options)])

    def __repr__(self) -> str:
        return "<Comparison: " + "\n ".join(self.answer) + ">"


def compare(
    log: Log, *, vs: Sequence[Keys] | Keys = (), on_run: Callable[[Keys], None] | None = None, **keys: Any
) -> Comparison:
    """Set deployments side by side, or without `vs`, rank the changes to this one that need no new GPU.

    The keywords are those of `simulate`, with `target_p99`, `target_tpot` and `margin`. Each of `vs` has the
    keywords that differ: `vs=[{"routing": "round-robin"}, {"tp": 8, "replicas": 2}]`.
    """
    settings.refuse_unknown(without_reading(keys), *SERVERS, Load, Goal)
    base, goal = settings.given(keys, *SERVERS, Load), settings.build(Goal, keys)
    others = list(vs) if isinstance(vs, Sequence) and not isinstance(vs, str) else [vs]
    if len(others) > MOST_OPTIONS:
        raise InputError(f"--vs is given {len(others)} times. Give at most {MOST_OPTIONS}.")
    # What would not start is refused before a long log is read.
    layout_of(deployment_of(base), None)
    for number, changed in enumerate(others, 1):
        with naming(f"--vs number {number}"):
            if isinstance(changed, str) or not changed:
                raise InputError('give the settings that differ, like --vs "--tp 8", or in Python {"tp": 8}.')
            settings.refuse_unknown(changed, *SERVERS, Load)
            layout_of(deployment_of(merged(base, changed)), None)
    bench = Comparer(trace := read_log(log, keys), base, goal, on_run)
    sides = bench.sides([("given", changed) for changed in others] or bench.best_changes())
    first, *options = (Compared.of(side, log_arguments(trace)) for side in sides)
    return Comparison(first, tuple(options), bench.goal)
