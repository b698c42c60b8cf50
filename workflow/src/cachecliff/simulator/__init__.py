"""A fleet of servers, simulated step by step by its engine's rules.

`spec` and `workload` say what to run, `run.simulate` runs it, and `result` holds the answer. `kernel` is compiled.
"""

from cachecliff.simulator.generated import generated
from cachecliff.simulator.result import Latency, Run
from cachecliff.simulator.run import simulate
from cachecliff.simulator.spec import ROUTINGS, Deployment, Load
from cachecliff.simulator.workload import Workload, starts_together, workload_of

__all__ = [
    "ROUTINGS",
    "Deployment",
    "Latency",
    "Load",
    "Run",
    "Workload",
    "generated",
    "simulate",
    "starts_together",
    "workload_of",
]
