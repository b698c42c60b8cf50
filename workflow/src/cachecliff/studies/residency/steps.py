"""The steps that analyse and draw the residency results."""

from pathlib import Path
from statistics import fmean

from cachecliff.cliff import rule
from cachecliff.cliff.fit import Fit
from cachecliff.cliff.laws import LAWS, Training
from cachecliff.cliff.posthoc import Mechanisms, PostHoc, back_test, fit_capacity, published_point, sweep_band
from cachecliff.cliff.rule import ObservedHalf
from cachecliff.cliff.seal import Seal, is_inconclusive
from cachecliff.documents import read_yaml
from cachecliff.evidence import Evidence, weakest
from cachecliff.files import json_bytes, read_as, read_json, six_digits
from cachecliff.probe.measurement import read_measurement
from cachecliff.records import encode
from cachecliff.report.figures import nothing
from cachecliff.report.residency import experiment_figures
from cachecliff.report.residency import figures as draw
from cachecliff.studies.residency.prediction import training_of


def _mechanisms(
    training: Training,
    fitted: Fit,
    stated: tuple[float, float],
    sealed: Seal,
    observed: tuple[ObservedHalf, ...],
) -> Mechanisms:
    # The publication's range is for the GPUs that it trained on, and not for one that was measured here.
    published = {a.device for a in fitted.anchors if a.evidence != Evidence.MEASURED}
    trained = sorted((l2, device, blob) for device, l2, blob in fitted.sizes if device in published)
    held_out = []
    for seen in observed:
        low, high = (seen.low_bytes, seen.high_bytes) if seen.scored else (seen.half_survival_bytes,) * 2
        ends = (low or 0) / sealed.l2_bytes, (high or 0) / sealed.l2_bytes
        model = str(sealed.protocol.model).removeprefix("NVIDIA ")
        held_out.append(published_point(training, model, sealed.l2_bytes, seen.blob_bytes, ends, seen.scored))
    return Mechanisms(
        tuple(published_point(training, device, l2, blob, stated, True) for l2, device, blob in trained),
        tuple(held_out),
        weakest([Evidence.REPORTED, fitted.found()[1]]),
    )


def post_hoc(
    *,
    fit: Path,
    seal: Path,
    measurement: Path,
    published_laws: Path,
    analysis: Path,
    fit_figure: list[Path],
    laws_figure: list[Path],
    mechanisms: Path | None = None,
) -> None:
    """All that was asked of the publication's figures with those figures in view."""
    fitted, sealed = read_as(Fit, fit), read_as(Seal, seal)
    reported, published = read_json(measurement), read_yaml(published_laws)
    training, observed = training_of(fitted, published_laws), rule.observations(sealed, reported)
    form = fit_capacity(sealed.l2_bytes, observed)
    trained = sorted((l2, device, blob) for device, l2, blob in fitted.sizes)
    stated = published["half_share_low"], published["half_share_high"]
    found = PostHoc(
        test=sealed.test,
        published_x_half=six_digits(training.published_x_half),
        null_from_published_bytes=six_digits(training.published_x_half * fmean(l2 for l2, _, _ in trained)),
        refit_prediction_bytes=six_digits(LAWS["ratio"].half_survival_bytes(training, sealed.l2_bytes, 0)),
        effective_share=six_digits(training.effective_share),
        capacity_fit=form,
        back_test=tuple(
            back_test(device, l2, blob, form, training.x_half, sealed.rule.band_share)
            for l2, device, blob in trained
        ),
        sweep=sweep_band(*stated, sealed.l2_bytes, sealed.band_bytes, observed),
        evidence={
            "capacity_fit": Evidence.REPORTED,
            "back_test": weakest([Evidence.REPORTED, fitted.found()[1]]),
            "sweep": Evidence.REPORTED,
        },
    )
    analysis.write_bytes(json_bytes(encode(found)))
    if mechanisms:
        mechanisms.write_bytes(json_bytes(encode(_mechanisms(training, fitted, stated, sealed, observed))))
    draw.anchor_fit(fitted, training.published_x_half).write(fit_figure)
    draw.half_survival(sealed, reported, form).write(laws_figure)


def draw_test(
    *, seal: Path, measurement: Path, training: list[Path], curves_figure: list[Path], laws_figure: list[Path]
) -> None:
    campaigns = [("training", read_measurement(path)) for path in training]
    if is_inconclusive(measured := read_json(measurement)):
        nothing("Nothing held out was measured").write(laws_figure)
    else:
        sealed, held_out = read_as(Seal, seal), read_measurement(measurement)
        if sealed.protocol.kind == "pollution" and not sealed.predictions:
            campaigns = []
            experiment_figures.polluters(held_out).write(laws_figure)
        else:
            draw.half_survival(sealed, measured).write(laws_figure)
        campaigns.append(("held out", held_out))
    draw.survival_curves(campaigns).write(curves_figure)


def draw_experiment(*, seal: Path, measurement: Path, result_figure: list[Path]) -> None:
    """For the experiments that give no survival curves."""
    found = None if is_inconclusive(read_json(measurement)) else read_measurement(measurement)
    if found and found.set_conflict and found.set_conflict.sets:
        picture = experiment_figures.caps(found, found.set_conflict)
    elif found and found.step_times:
        picture = experiment_figures.steps(found, found.step_times, read_as(Seal, seal))
    else:
        picture = nothing("Nothing could be measured")
    picture.write(result_figure)
