"""The public functions. Each joins a result to its sentences."""
