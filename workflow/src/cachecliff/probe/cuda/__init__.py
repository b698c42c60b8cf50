"""An NVIDIA GPU's L2."""
