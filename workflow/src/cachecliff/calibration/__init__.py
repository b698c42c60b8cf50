"""Fit the constants of the step-time model to measured times, and test them on times left out."""
