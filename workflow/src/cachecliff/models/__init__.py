"""Model architectures and checkpoints."""
