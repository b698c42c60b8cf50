"""How long a server takes: the step time, the closed form and the simulation."""
