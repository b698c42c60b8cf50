"""The step that draws every tier figure, so that the plotting libraries load once."""

from pathlib import Path

from pydantic import TypeAdapter

from cachecliff.files import read_json
from cachecliff.planning.answer import Sized
from cachecliff.planning.talk import TalkCheck
from cachecliff.report.figures import Picture, axes, picture
from cachecliff.report.sizing import figures as tiers_figures
from cachecliff.report.sizing import validation_figures as tiers_validation_figures
from cachecliff.serving.fit import Prediction

FILES_PER_FIGURE = 3


def _not_run() -> Picture:
    with axes(height_in=1) as (plot,):
        plot.text(0.5, 0.5, "Not run: the log was not at hand.", ha="center", va="center")
        plot.set_axis_off()
        return picture(plot, [{"status": "not run"}])


def draw(*, validation: Path, sizings: list[Path], figures: list[Path]) -> None:
    """`figures` lists the files of the four validation figures, and then of two for each scenario."""
    checked = read_json(validation)
    talk = TypeAdapter(TalkCheck).validate_python(checked["talk"])
    fitted, further = ([Prediction(**row) for row in checked[key]] for key in ("points", "further_points"))
    pictures = [
        tiers_validation_figures.points_figure(fitted, further),
        tiers_validation_figures.miss_rate_figure(talk.slide_11),
        tiers_validation_figures.capacity_figure(talk.slide_12),
        tiers_validation_figures.pressure_figure(talk.slide_13),
    ]
    for path in sizings:
        if saved := read_json(path)["sizing"]:
            sizing = TypeAdapter(Sized).validate_python(saved)
            pictures += [tiers_figures.reuse_figure(sizing), tiers_figures.map_figure(sizing)]
        else:
            pictures += [_not_run()] * 2
    for drawn, start in zip(pictures, range(0, len(figures), FILES_PER_FIGURE), strict=True):
        drawn.write(figures[start : start + FILES_PER_FIGURE])
