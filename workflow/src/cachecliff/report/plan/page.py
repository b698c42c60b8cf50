"""The figure of cost against latency, and the page that `cachecliff plan --report` writes."""

import shlex
from pathlib import PurePath

from cachecliff.report.figures import GREY, PALETTE, Picture, axes, picture
from cachecliff.report.page import render
from cachecliff.report.plan.result import Plan, candidate_row
from cachecliff.report.plan.text import gpu_name
from cachecliff.report.sizing.figures import plain_log_axis


def cost_figure(plan: Plan) -> Picture:
    """A simulation that was stopped has no p99, so its fleet is drawn along the top edge."""
    ended = [(trial, trial.latency.ttft_p99_s) for trial in plan.candidates if trial.latency]
    limit_s = plan.limits.ttft_p99_s
    top_s = 1.12 * max([limit_s, *(p99_s for _, p99_s in ended)])
    with axes(height_in=4.8) as (plot,):
        if stopped := [trial.fleet.cost_per_hour for trial in plan.candidates if not trial.latency]:
            plot.plot(
                stopped, [top_s] * len(stopped), "^", color=GREY, alpha=0.4, label="too slow; stopped early"
            )
        for index, gpu in enumerate(dict.fromkeys(trial.fleet.gpu for trial, _ in ended)):
            colour, name = PALETTE[index % len(PALETTE)], gpu_name(gpu)
            for tiered, marker, label in (
                (False, "o", f"{name}, no tier"),
                (True, "s", f"{name} with a tier"),
            ):
                kind = [(t, s) for t, s in ended if t.fleet.gpu == gpu and bool(t.fleet.tiers) is tiered]
                if kind:
                    plot.scatter(
                        [trial.fleet.cost_per_hour for trial, _ in kind],
                        [p99_s for _, p99_s in kind],
                        marker=marker,
                        edgecolors=colour,
                        facecolors=[colour if trial.meets else "white" for trial, _ in kind],
                        alpha=0.7,
                        label=label,
                    )
        plot.axhline(limit_s, color=GREY, linestyle="--", label="target, less the margin")
        if best := plan.plan:
            plot.plot(best.cost_per_hour, best.latency.ttft_p99_s, "k*", markersize=16, label="the plan")
        costs = [trial.fleet.cost_per_hour for trial in plan.candidates]
        if costs and max(costs) > 20 * min(costs):
            plain_log_axis(plot, "x")
        plot.set(xlabel="Cost an hour", ylabel="p99 TTFT (s)", ylim=(0, 1.05 * top_s))
        plot.legend(ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.16))
        return picture(plot, [candidate_row(trial) for trial in plan.candidates])


def _without_folders(words: list[str]) -> list[str]:
    """A page is shared, so it names each file but not where the file was."""
    return [PurePath(word).name if word.startswith(("/", "~", "../")) else word for word in words]


def plan_page(plan: Plan, model: str) -> bytes:
    commands = [
        shlex.join(_without_folders(shlex.split(line))) if line.startswith("vllm") else line
        for line in plan.settings
    ]
    check = plan.plan and shlex.join(["cachecliff", *_without_folders(plan.plan.simulate)])
    svg = cost_figure(plan).svg if plan.candidates else None
    return render("plan.html.j2", plan=plan, model=model, settings=commands, check=check, svg=svg)
