import numpy as np
import pytest
from scipy.optimize import curve_fit

from cachecliff import InputError
from cachecliff.cliff.anchors import Anchor, read_anchors, replace_measured
from cachecliff.cliff.fit import FitError, fit_cliff
from cachecliff.runner.home import HOME

ANCHORS = HOME / "resources" / "anchors.csv"


def points(pairs, device="X1"):
    return [Anchor(device, 100, 50, share, survival, "synthetic") for share, survival in pairs]


def test_the_frozen_anchors_give_the_refit_that_scipy_gives():
    anchors = read_anchors(ANCHORS)
    fit = fit_cliff(anchors)
    shares, survival = np.array([(a.pollution_share or 1e-300, a.survival) for a in anchors]).T
    best, covariance = curve_fit(
        lambda x, k, h: 1 / (1 + np.exp(k * np.log(x / h))), shares, survival, (1, 0.4)
    )
    assert (fit.k, fit.x_half) == pytest.approx(best, rel=1e-3)
    assert (fit.k_error, fit.x_half_error) == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-2)
    assert (round(fit.k, 2), round(fit.x_half, 3), round(fit.r_squared, 3)) == (1.48, 0.309, 0.885)
    assert fit_cliff(anchors[::-1]) == fit


def test_a_known_cliff_is_recovered():
    fit = fit_cliff(points((x, round(1 / (1 + (x / 0.6) ** 5), 3)) for x in np.linspace(0, 2, 14)))
    assert (fit.k, fit.x_half) == pytest.approx((5, 0.6), rel=0.01)


@pytest.mark.parametrize(
    "survival", [(1, 1, 1, 1), (0, 0, 0, 0), (0.5,) * 4, (0, 0.25, 0.75, 1), (1, 0.99, 0.97, 0.95), (1, 0)]
)
def test_points_without_a_cliff_are_refused(survival):
    with pytest.raises(FitError, match="converge"):
        fit_cliff(points(zip((0, 0.25, 0.5, 1), survival, strict=False)) * 3)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("H100,50,25.2,0.25,0.5", "H100,50,25.2,0.25,50", "line 7: survival is 50"),
        ("H100,50,25.2,0.25", "H100,50,25.2,25", "line 7: pollution_share"),
        ("H100,50,25.2,0.25", "H100,-50,25.2,0.25", "above zero"),
        ("H100,50,25.2,0.25", "h100,60,25.2,0.25", "another l2_mb"),
        ("H100,50,25.2,0.25", "H100,50,25.2,0.5", "line 8: an earlier row"),
        ("reconstructed", "measured", "raw timings"),
        ("survival", "survivors", "no line is a header"),
    ],
)
def test_malformed_anchors_name_the_place(tmp_path, old, new, cause):
    (path := tmp_path / "anchors.csv").write_text(ANCHORS.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_anchors(path)


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("NVIDIA A100-SXM4-80GB", {"H100", "H200"}),
        ("NVIDIA H100 80GB HBM3", {"A100-80", "H200"}),
        ("NVIDIA A10", {"A100-80", "H100", "H200"}),
    ],
)
def test_a_measured_gpu_replaces_only_its_own_anchors(name, kept):
    merged = replace_measured(read_anchors(ANCHORS), points([(0, 1)], name))
    assert {anchor.device for anchor in merged} == kept | {name}
