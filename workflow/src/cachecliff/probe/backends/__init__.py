"""The devices that the probe can time."""
