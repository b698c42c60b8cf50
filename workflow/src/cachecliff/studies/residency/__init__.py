"""The L2 residency study: fit, seal, measure and judge."""
