"""Time `cachecliff plan` on the Mooncake hour, over two GPU types and two tiers, as a whole process.

The ratio is to one `simulate` process for the fleet that it finds. The target is under a minute on two cores.
"""

import json
import os
import subprocess
import sys
import time

from _shared import mooncake_file

ASKED = (
    "--model llama-3.1-70b --gpu h100=2.50/h --gpu h200=3.50/h --tier ddr=2TB,price=4/GB "
    "--tier storage=16TB,price=100/TB --target-p99 10s --target-tpot 60ms"
)


def timed(*arguments):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "cachecliff", *arguments, "--json"], capture_output=True, check=True
    )
    return time.perf_counter() - start, json.loads(done.stdout)


def main():
    log = mooncake_file()
    timed("plan", log, "--requests", "100", *ASKED.split())  # Compiles what the first run would.
    plan_s, answer = timed("plan", log, *ASKED.split())
    simulate_s, again = timed(*answer["plan"]["simulate"])
    assert again["ttft_s"]["p99"] <= 10 and again["tpot_s"]["mean"] <= 0.06
    print(
        f"plan: {plan_s:.1f} s for {len(answer['candidates'])} fleets on {len(os.sched_getaffinity(0))} cores, "
        f"{plan_s / simulate_s:.1f} times one simulate process ({simulate_s:.2f} s)"
    )
    if plan_s > 60:
        sys.exit("missed: the plan must take under a minute")


if __name__ == "__main__":
    main()
