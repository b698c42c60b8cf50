"""A prediction for a real server: calibrated on training loads, sealed, and judged on a load that was held out."""
