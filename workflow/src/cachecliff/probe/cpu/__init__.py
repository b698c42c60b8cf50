"""One core's private L2."""
