"""The compiled part of the simulator."""
