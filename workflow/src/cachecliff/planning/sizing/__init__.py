"""The sizes of one server's tiers: by the closed form for an assumed workload, and by simulation for a log."""
