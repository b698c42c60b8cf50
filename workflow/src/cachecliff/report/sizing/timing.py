"""The words of `ttft` and `calibrate`, and of the error that applies to a predicted time."""

from cachecliff.serving.accuracy import ExpectedError


def error_in_words(error: ExpectedError) -> str:
    return (
        f"Expect an error of about {error.ttft:.0%} in TTFT and {error.tpot:.0%} in TPOT. "
        f"That is the mean over {error.points:,} measurements of {error.basis}."
    )
