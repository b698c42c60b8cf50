"""How a scheduler keeps KV. Each cache has its own arrays, which a run holds as `Sim.memory`."""
