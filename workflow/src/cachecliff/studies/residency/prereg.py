"""The steps on either side of held-out data: the seal before it, and the verdict after."""

from pathlib import Path
from typing import Any

from cachecliff.cliff.laws import LAWS, rmse
from cachecliff.errors import CachecliffError
from cachecliff.evidence import weakest
from cachecliff.files import json_bytes, read_json, sha256_file
from cachecliff.receipts import ledger, rule, store
from cachecliff.receipts.history import bare_verdict, latest_measurement
from cachecliff.receipts.layout import Run
from cachecliff.receipts.seal import register, require, require_free
from cachecliff.receipts.timestamp import stamp


def seal_prediction(*, run: Run, prediction: Path, timestamp_url: str | None, seal: Path) -> None:
    """The held-out step needs this step's output, so it also waits for the timestamp."""
    proposed = read_json(prediction)
    if "inconclusive" in proposed:
        # Or worse training data would be a way to make a verdict vanish.
        require_free(run, ledger.read(run), proposed["test"], "its training gives no prediction")
        seal.write_bytes(prediction.read_bytes())
        return
    digest = register(run, proposed)
    if timestamp_url:
        stamp(run, proposed["test"], digest, timestamp_url)
    seal.write_bytes(store.get(run, digest))


def verdict_figures(sealed: dict[str, Any], measurement: Path) -> dict[str, Any]:
    """The part of a verdict's result that follows from the seal and the measurement alone."""
    measured = read_json(measurement)
    observed, outcomes = rule.observations(sealed, measured), rule.outcomes(sealed, measured)
    halves = [seen.half_survival_bytes for seen in observed]
    figures = {
        "evidence": measured["evidence"],
        "replay": measured["format"] == "cachecliff.reported",
        "inconclusive": measured["inconclusive"],
        "protocol": sealed["protocol"],
        "band_bytes": round(rule.band_bytes(sealed)),
        "observations": observed,
        "laws": [
            {
                "law": law,
                "title": LAWS[law].title,
                "predicted_bytes": predicted,
                "rmse_bytes": None if (error := rmse(predicted, halves)) is None else round(error),
                "outcome": outcomes[law],
                "evidence": weakest([sealed["evidence"][law], measured["evidence"]]),
            }
            for law, predicted in sealed["predictions"].items()
        ],
    }
    if sealed["protocol"]["kind"] == "byte-true":
        from cachecliff.probe.measurement import read_measurement

        figures["byte_true"] = read_measurement(measurement).byte_true_verdict
    return figures


def give_verdict(*, run: Run, seal: Path, measurement: Path, verdict: Path) -> None:
    """The ledger keeps the bare verdict. The result adds what a reader needs beside it."""
    sealed = read_json(seal)
    if "inconclusive" in sealed:
        verdict.write_bytes(seal.read_bytes())
        return
    test, links = sealed["test"], {"seal": sha256_file(seal), "measurement": sha256_file(measurement)}
    with ledger.writing(run) as book:
        require(run, book.entries, test, links["seal"])
        if latest_measurement(book.entries, sealed) != links["measurement"]:
            raise CachecliffError(f"{measurement} is not the ledger's measurement of test {test!r}.")
        bare = bare_verdict(book.entries, links["seal"], sealed, links["measurement"], read_json(measurement))
        digest = store.put(run, json_bytes(bare))
        if not ledger.select(book.entries, "verdict", verdict=digest):
            book.append("verdict", test, **links, verdict=digest)
    verdicts = [entry["verdict"] for entry in ledger.select(book.entries, "verdict", subject=test)]
    history = {
        "amendments": [entry["reason"] for entry in ledger.select(book.entries, "amendment", subject=test)],
        "other_verdicts": [store.get_json(run, other) for other in verdicts if other != digest],
    }
    verdict.write_bytes(json_bytes(bare | verdict_figures(sealed, measurement) | history))
