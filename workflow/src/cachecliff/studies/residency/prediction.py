"""The prediction step: everything that a seal will hold."""

from pathlib import Path
from typing import Any

from cachecliff.cliff.anchors import MB
from cachecliff.cliff.laws import LAWS, Training
from cachecliff.documents import read_yaml
from cachecliff.errors import InputError
from cachecliff.evidence import Evidence
from cachecliff.files import json_bytes, read_json, sha256_file, six_digits
from cachecliff.probe.protocol import Protocol
from cachecliff.receipts.formats import document


def training_of(fitted: dict[str, Any], published_laws: Path) -> Training:
    published = read_yaml(published_laws)
    try:
        x_half = published["ratio_prediction_mb"] / published["ratio_prediction_l2_mb"]
        null_bytes = published["null_mb"] * MB
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(
            f"{published_laws}: needs ratio_prediction_mb, ratio_prediction_l2_mb and null_mb."
        ) from error
    sizes = {(a["device"], a["l2_bytes"], a["blob_bytes"]) for a in fitted["anchors"]}
    return Training(
        fitted["fit"]["x_half"], [(l2, blob) for _, l2, blob in sorted(sizes)], x_half, null_bytes
    )


def _on_trained_device(test: str, protocol: dict[str, Any], devices: list[dict[str, Any]]) -> dict[str, Any]:
    """A protocol that names no device is for the trained one. The machine that runs this step is never asked."""
    if protocol["model"] and protocol["l2_bytes"]:
        return protocol
    alike = {(seen["model"], seen["l2_bytes"]) for seen in devices if seen["device"] == protocol["device"]}
    if len(alike) != 1:
        raise InputError(
            f"test {test!r} trains on several devices. Give its held-out protocol `model` and `l2_bytes`."
        )
    model, l2_bytes = alike.pop()
    Protocol.from_json(protocol).require_device(model, l2_bytes)
    return protocol | {"model": model, "l2_bytes": l2_bytes}


def predict(
    *,
    fit: Path,
    published_laws: Path,
    test: str,
    protocol: dict[str, Any],
    laws: list[str],
    band_share: float,
    prediction: Path,
) -> None:
    fitted = read_json(fit)
    if fitted["inconclusive"]:
        prediction.write_bytes(
            json_bytes(document("inconclusive", test=test, inconclusive=fitted["inconclusive"]))
        )
        return
    protocol = _on_trained_device(test, protocol, fitted["devices"])
    l2_bytes, training = protocol["l2_bytes"], training_of(fitted, published_laws)
    sizes = Protocol.from_json(protocol).blob_bytes(l2_bytes)
    evidence = {"fit": fitted["evidence"], "publication": Evidence.REPORTED, "none": Evidence.MEASURED}
    uses_publication = any(LAWS[law].basis == "publication" for law in laws)
    proposed = document(
        "seal",
        test=test,
        training=fitted["training"]
        | ({"published laws": sha256_file(published_laws)} if uses_publication else {}),
        protocol=protocol,
        blobs=[
            {"bytes": size, "low_confidence": share in protocol["low_confidence"]}
            for share, size in zip(protocol["blobs"], sizes, strict=True)
        ],
        rule={"band_share": band_share},
        evidence={law: evidence[LAWS[law].basis] for law in laws},
        predictions={
            law: [
                round(six_digits(LAWS[law].half_survival_bytes(training, l2_bytes, size))) for size in sizes
            ]
            for law in laws
        },
    )
    prediction.write_bytes(json_bytes(proposed))
