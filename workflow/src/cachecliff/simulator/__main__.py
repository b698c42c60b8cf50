"""`python -m cachecliff.simulator [ENGINE...]` compiles the simulator now, so that its first use need not."""

import sys

from cachecliff.serving.step_time import LinearStep
from cachecliff.simulator import Deployment, generated, simulate
from cachecliff.simulator.kernel.schedulers import SCHEDULERS

if __name__ == "__main__":
    for engine in sys.argv[1:] or SCHEDULERS:
        deployment = Deployment(step_time=LinearStep(0.01, 0, 0, 0).step_time(), engine=engine)
        simulate(deployment, generated([10], 2, concurrency=1))
