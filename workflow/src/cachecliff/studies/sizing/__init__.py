"""The tiered memory study."""
