"""Time `cachecliff plan` as a whole process, beside one `simulate` process for the fleet that it finds.

The targets are for two idle cores: Mooncake over two GPU types and two tiers, and 500 agent sessions on a large model.
"""

import json
import sys

from _shared import judge, program, source_files

CASES = {
    "mooncake": (
        30,
        "--model llama-3.1-70b --gpu h100=2.50/h --gpu h200=3.50/h --tier ddr=2TB,price=4/GB "
        "--tier storage=16TB,price=100/TB --target-p99 10s --target-tpot 60ms",
    ),
    "weka": (
        120,
        "--model minimax-m2.5 --sessions 500 --drop-past-context --gpu h200=3.50/h --tier ddr=2TB,price=4/GB "
        "--target-p99 10s --target-tpot 30ms",
    ),
}


def timed(*arguments):
    cost = program(sys.executable, "-m", "cachecliff", *arguments, "--json")
    return cost, json.loads(cost.output)


def main():
    targets = []
    # Compiles what the first run would.
    timed("plan", *source_files("mooncake"), "--requests", "100", *CASES["mooncake"][1].split())
    print(
        "| Log | Fleets simulated | Wall | CPU | Memory | CPU ÷ one `simulate` |\n|---|---|---|---|---|---|"
    )
    for name, (most_s, asked) in CASES.items():
        planning, answer = timed("plan", *source_files(name), *asked.split())
        simulating, again = timed("simulate", *source_files(name), *answer["plan"]["flags"], *load_of(answer))
        assert again["ttft_s"]["p99"] == answer["plan"]["latency"]["ttft_p99_s"]
        print(
            f"| {name} | {len(answer['candidates'])} | {planning} | {planning.cpu_s / simulating.cpu_s:.1f} |"
        )
        targets.append((f"Plan for {name}", planning.wall_s, " s", "≤", most_s))
    return judge(targets)


def load_of(answer):
    """The flags that follow the fleet's own in its command."""
    words, flags = answer["plan"]["simulate"], answer["plan"]["flags"]
    return words[words.index(flags[0]) + len(flags) :]


if __name__ == "__main__":
    sys.exit(main())
