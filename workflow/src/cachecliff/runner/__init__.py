"""What starts, records and recomputes a run: the config, the launch, the steps and their dispatch."""
