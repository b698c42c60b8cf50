"""Which of the measured errors applies to a server."""

from dataclasses import dataclass

from cachecliff.serving.server import Server


@dataclass(frozen=True)
class ExpectedError:
    """Means of |predicted ÷ measured − 1| over `points` measurements that the fit left out."""

    ttft: float
    tpot: float
    basis: str
    points: int


def error_of(server: Server) -> ExpectedError:
    calibration = server.calibration
    error = calibration.check_error or calibration.held_out_error or calibration.fit_error
    return ExpectedError(error, error, "single requests on an idle server", calibration.check_points)
