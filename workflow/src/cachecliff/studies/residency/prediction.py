"""The steps before a seal: the fit, which is given training inputs and nothing else, and the prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cachecliff.cliff.anchors import ANCHORS, MB, Anchor, read_anchors, replace_measured
from cachecliff.cliff.fit import Fit, FitError, TrainedDevice, fit_cliff
from cachecliff.cliff.laws import LAWS, Training
from cachecliff.cliff.rule import case_of
from cachecliff.cliff.seal import Blob, Estimator, Inconclusive, PredictedStep, Rule, Seal
from cachecliff.documents import read_yaml
from cachecliff.errors import InputError, unknown_name
from cachecliff.evidence import Evidence, weakest
from cachecliff.files import json_bytes, read_as, sha256_file, six_digits
from cachecliff.probe.experiments.step_times import cases
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import Measurement, read_measurement
from cachecliff.probe.protocol import Protocol
from cachecliff.records import Document, Json, encode


def _anchors_of(measurement: Measurement) -> list[Anchor]:
    name, l2_bytes, evidence = measurement.name, measurement.l2_bytes or 0, measurement.evidence
    return [
        Anchor(name, l2_bytes, curve.blob_bytes, six_digits(p / l2_bytes), six_digits(s), evidence)
        for curve in measurement.unprotected
        if curve.sampled and not curve.low_confidence
        for p, s in zip(curve.pollution_bytes, curve.sampled.normalised, strict=True)
    ]


def _why_unusable(measured: dict[str, Measurement]) -> str | None:
    for name, measurement in measured.items():
        if measurement.inconclusive:
            return f"training campaign {name}: {measurement.inconclusive}"
        if not _anchors_of(measurement):
            return f"training campaign {name}: every curve is low-confidence"
    return None


def fit_training(*, anchors: list[Path], measurements: list[Path], fit: Path) -> None:
    """A table that gives no cliff is an error. A machine that gives none is a finding: `inconclusive`."""
    measured = {path.stem: read_measurement(path) for path in measurements}
    fitted = Fit(
        ({ANCHORS: sha256_file(anchors[0])} if anchors else {})
        | {p.stem: sha256_file(p) for p in measurements},
        tuple(TrainedDevice(m.protocol.device, m.name, m.l2_bytes) for m in measured.values()),
        _why_unusable(measured),
    )
    if not fitted.inconclusive:
        points = replace_measured(
            [anchor for path in anchors for anchor in read_anchors(path)],
            [anchor for measurement in measured.values() for anchor in _anchors_of(measurement)],
        )
        try:
            evidence = weakest(point.evidence for point in points)
            fitted = replace(fitted, fit=fit_cliff(points), evidence=evidence, anchors=tuple(points))
        except FitError as error:
            if not measured:
                raise FitError(
                    f"{anchors[0]}: {error}. Give points on both sides of half-survival."
                ) from error
            fitted = replace(fitted, inconclusive=str(error))
    fit.write_bytes(json_bytes(encode(fitted)))


@dataclass(frozen=True)
class FrozenStepTimes(Document):
    """The serving model's predictions, as figures, so that a later model disturbs no seal."""

    KIND = "step-time-predictions"
    gpus: Mapping[str, tuple[PredictedStep, ...]]


def training_of(fitted: Fit, published_laws: Path) -> Training:
    published = read_yaml(published_laws)
    try:
        x_half = published["ratio_prediction_mb"] / published["ratio_prediction_l2_mb"]
        null_bytes = published["null_mb"] * MB
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(
            f"{published_laws}: needs ratio_prediction_mb, ratio_prediction_l2_mb and null_mb."
        ) from error
    return Training(
        fitted.found()[0].x_half, [(l2, blob) for _, l2, blob in fitted.sizes], x_half, null_bytes
    )


def _on_trained_device(test: str, protocol: Protocol, fitted: Fit) -> Protocol:
    """A protocol that names no device is for the trained one. The machine that runs this step is never asked."""
    if protocol.model and protocol.l2_bytes:
        return protocol
    alike = {seen for seen in fitted.devices if seen.device == protocol.device}
    if len(alike) != 1:
        raise InputError(
            f"test {test!r} trains on several devices. Give its held-out protocol `model` and `l2_bytes`."
        )
    (trained,) = alike
    protocol.require_device(trained.model, trained.l2_bytes)
    return replace(protocol, model=trained.model, l2_bytes=trained.l2_bytes)


def _estimator(law: str, fitted: Fit) -> Estimator:
    """A measured training curve is one of sampled lines, and so is a law that was fitted to it."""
    return "sampled" if LAWS[law].basis == "fit" and fitted.devices else LAWS[law].estimator


def _frozen_steps(path: Path, gpu: str, protocol: Protocol) -> tuple[PredictedStep, ...]:
    gpus = read_as(FrozenStepTimes, path).gpus
    if gpu not in gpus:
        raise InputError(f"{path}: {unknown_name('GPU', gpu, gpus)}")
    timed = set(map(case_of, cases(protocol)))
    if not (steps := tuple(step for step in gpus[gpu] if case_of(step) in timed)):
        raise InputError(f"{path}: it predicts none of the steps that the protocol times on {gpu!r}.")
    return steps


def predict(
    *,
    fit: Path,
    published_laws: Path,
    test: str,
    protocol: Json,
    laws: list[str],
    band_share: float,
    prediction: Path,
    name_estimators: bool = False,
    frozen_steps: Sequence[Path] = (),
    steps_of: str | None = None,
) -> None:
    """`steps_of` is the GPU whose step times are taken from `frozen_steps`."""
    fitted = read_as(Fit, fit)
    if fitted.inconclusive:
        prediction.write_bytes(json_bytes(encode(Inconclusive(test, fitted.inconclusive))))
        return
    sealed = _on_trained_device(test, parse_protocol(protocol), fitted)
    l2_bytes, training = sealed.l2_bytes or 0, training_of(fitted, published_laws)
    sizes, sources = sealed.blob_bytes(l2_bytes), dict(fitted.training)
    if any(LAWS[law].basis == "publication" for law in laws):
        sources["published laws"] = sha256_file(published_laws)
    evidence = {"fit": fitted.found()[1], "publication": Evidence.REPORTED, "none": Evidence.MEASURED}
    proposed = Seal(
        test,
        sources,
        sealed,
        tuple(
            Blob(size, share in sealed.low_confidence)
            for share, size in zip(sealed.blobs, sizes, strict=True)
        ),
        Rule(band_share),
        evidence={law: evidence[LAWS[law].basis] for law in laws},
        predictions={
            law: tuple(round(six_digits(LAWS[law].half_survival_bytes(training, l2_bytes, b))) for b in sizes)
            for law in laws
        },
        estimators={law: _estimator(law, fitted) for law in laws if name_estimators},
        step_times=_frozen_steps(frozen_steps[0], steps_of, sealed) if steps_of else (),
    )
    prediction.write_bytes(json_bytes(encode(proposed)))


def predict_each(
    *, fit: Path, published_laws: Path, frozen_steps: list[Path], tests: list[Json], predictions: list[Path]
) -> None:
    """One job for all the tests that wait for a device, since a job takes longer to start than to predict."""
    for test, path in zip(tests, predictions, strict=True):
        predict(fit=fit, published_laws=published_laws, frozen_steps=frozen_steps, prediction=path, **test)
