"""GPUs, memory tiers and calibrations."""
