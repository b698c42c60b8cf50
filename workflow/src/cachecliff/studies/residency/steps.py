"""The steps that analyse and draw the residency results."""

from pathlib import Path
from statistics import fmean

from cachecliff.cliff.laws import LAWS
from cachecliff.cliff.posthoc import back_test, fit_capacity, sweep_band
from cachecliff.documents import read_yaml
from cachecliff.evidence import Evidence, weakest
from cachecliff.files import json_bytes, read_json, six_digits
from cachecliff.probe.measurement import read_measurement
from cachecliff.receipts import rule
from cachecliff.receipts.formats import document
from cachecliff.report.residency import figures as draw
from cachecliff.studies.residency.prediction import training_of


def replay(
    *,
    fit: Path,
    seal: Path,
    measurement: Path,
    published_laws: Path,
    analysis: Path,
    fit_figure: list[Path],
    laws_figure: list[Path],
) -> None:
    """What the publication did after seeing its held-out points, and our sweep over its anchor band."""
    fitted, sealed, reported = read_json(fit), read_json(seal), read_json(measurement)
    training, published = training_of(fitted, published_laws), read_yaml(published_laws)
    l2_bytes, observed = sealed["protocol"]["l2_bytes"], rule.observations(sealed, reported)
    form = fit_capacity(l2_bytes, observed)
    trained = sorted({(a["l2_bytes"], a["device"], a["blob_bytes"]) for a in fitted["anchors"]})
    band = published["half_share_low"], published["half_share_high"]
    fields = document(
        "replay",
        test=sealed["test"],
        published_x_half=six_digits(training.published_x_half),
        null_from_published_bytes=six_digits(training.published_x_half * fmean(l2 for l2, _, _ in trained)),
        refit_prediction_bytes=six_digits(LAWS["ratio"].half_survival_bytes(training, l2_bytes, 0)),
        effective_share=six_digits(training.effective_share),
        capacity_fit=form,
        back_test=[
            back_test(device, l2, blob, form, training.x_half, sealed["rule"]["band_share"])
            for l2, device, blob in trained
        ],
        sweep=sweep_band(*band, l2_bytes, rule.band_bytes(sealed), observed),
        evidence={
            "capacity_fit": Evidence.REPORTED,
            "back_test": weakest([Evidence.REPORTED, fitted["evidence"]]),
            "sweep": Evidence.REPORTED,
        },
    )
    analysis.write_bytes(json_bytes(fields))
    draw.anchor_fit(fitted, training.published_x_half).write(fit_figure)
    draw.half_survival(sealed, reported, form).write(laws_figure)


def draw_test(
    *, seal: Path, measurement: Path, training: list[Path], curves_figure: list[Path], laws_figure: list[Path]
) -> None:
    sealed, measured = read_json(seal), read_json(measurement)
    campaigns = [("training", read_measurement(path)) for path in training]
    if "inconclusive" in sealed:
        draw.nothing("No prediction was sealed").write(laws_figure)
    else:
        campaigns.append(("held out", read_measurement(measurement)))
        draw.half_survival(sealed, measured).write(laws_figure)
    draw.survival_curves(campaigns).write(curves_figure)
