"""The title, unit and note of each claim on L2 residency, by its key."""

TITLES = {
    "k": ("Cliff sharpness k", ""),
    "k_error": ("Standard error of k", ""),
    "x_half": ("Half-survival x½", "× L2"),
    "r_squared": ("R² of the fit", ""),
    "fit_rmse": ("RMSE of the fit", ""),
    "ratio_prediction": ("Ratio law on the L40S", "MB"),
    "implied_x_half": ("x½ behind the published prediction", "× L2"),
    "null_prediction": ("Absolute-byte null", "MB"),
    "capacity_slope": ("Capacity form: slope", ""),
    "capacity_offset": ("Capacity form: offset", "MB"),
    "capacity_share": ("L − b on the {device}", "× L2"),
    "blob_share.smallest_trained": ("Blob's share of the largest trained cache", "%"),
    "blob_share.largest_trained": ("Blob's share of the smallest trained cache", "%"),
    "blob_share.held_out": ("The same blob's share of the L40S cache", "%"),
    "ratio_rmse": ("RMSE of the ratio law", "MB"),
    "ratio_verdict": ("Ratio law on the held-out GPU", ""),
    "laws_fitting_all": ("Of the ratio and capacity laws, how many fit all four GPUs", ""),
    "half_survival": ("L40S half-survival, {blob_mb:g} MB blob", "MB"),
}
FOLLOW_UPS = {
    "l40s-dense": "Denser L40S grid",
    "set-conflict": "Set-conflict probe",
    "byte-true": "Byte-true cross-check",
}
_POST_HOC = "This line was fitted to the held-out points after they were seen."
NOTES = {
    "k": "It is judged by the published error.",
    "x_half": "The refit's standard error is {error:.2g}.",
    "r_squared": "The publication's own anchors are not public.",
    "ratio_prediction": "It follows from our refit.",
    "capacity_slope": _POST_HOC,
    "capacity_offset": _POST_HOC,
    "ratio_verdict": "Our rule was applied to the reported figures, so the test is not blind.",
    "half_survival": "It is judged by the sealed band.",
    "no_l40s": "No L40S has been measured here.",
    "follow_up": "The publication designed this experiment. It differs if it goes against their conclusion.",
    "follow_up_waiting": "The publication designed this experiment, and it is sealed here. It has not run on a GPU.",
    "follow_up_inconclusive": "The publication designed this experiment. It ran here, and was inconclusive.",
    "exploratory": "Exploratory: the prediction was changed after its data had been sought.",
}
