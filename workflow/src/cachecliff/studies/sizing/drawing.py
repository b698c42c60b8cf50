"""The step that draws every tier figure, so that the plotting libraries load once."""

from pathlib import Path

from pydantic import TypeAdapter

from cachecliff.calibration.records import ServersCheck
from cachecliff.files import read_as
from cachecliff.planning.sizing.options import Sized
from cachecliff.report.figures import not_run_figure
from cachecliff.report.sizing import figures as tiers_figures
from cachecliff.report.sizing import validation_figures
from cachecliff.report.sizing.stored import SizedScenario, TierValidation

FILES_PER_FIGURE = 3


def draw(*, validation: Path, servers: Path, sizings: list[Path], figures: list[Path]) -> None:
    """`figures` lists the files of the seven validation figures, and then of two for each scenario."""
    checked = read_as(TierValidation, validation)
    talk, real = checked.talk, read_as(ServersCheck, servers)
    pictures = [
        validation_figures.points_figure(checked.points, checked.further_points),
        validation_figures.load_figure(real.points),
        validation_figures.ladders_figure(real.stages),
        validation_figures.gains_figure(real.stages),
        validation_figures.miss_rate_figure(talk.slide_11),
        validation_figures.capacity_figure(talk.slide_12),
        validation_figures.pressure_figure(talk.slide_13),
    ]
    for path in sizings:
        if saved := read_as(SizedScenario, path).sizing:
            sizing = TypeAdapter(Sized).validate_python(saved)
            pictures += [tiers_figures.reuse_figure(sizing), tiers_figures.map_figure(sizing)]
        else:
            pictures += [not_run_figure()] * 2
    for drawn, start in zip(pictures, range(0, len(figures), FILES_PER_FIGURE), strict=True):
        drawn.write(figures[start : start + FILES_PER_FIGURE])
