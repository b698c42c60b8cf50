"""The offload headroom study."""
