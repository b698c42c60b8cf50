"""The steps that a rule or a manifest may name.

Manifests store the ids, so an id never changes. Its function may move: only the right-hand side follows it.
"""

from collections.abc import Callable
from pkgutil import resolve_name

STEPS = {
    # L2 residency
    "campaigns:measure_training": "studies.residency.campaigns:measure_training",
    "campaigns:measure_held_out": "studies.residency.campaigns:measure_held_out",
    "training:fit_training": "studies.residency.prediction:fit_training",
    "prediction:predict": "studies.residency.prediction:predict",
    "prediction:predict_each": "studies.residency.prediction:predict_each",
    "prereg:seal_each": "studies.residency.campaigns:seal_each",
    "prereg:seal_prediction": "studies.residency.campaigns:seal_prediction",
    "prereg:give_verdict": "studies.residency.campaigns:give_verdict",
    "residency:replay": "studies.residency.steps:post_hoc",
    "residency:draw_test": "studies.residency.steps:draw_test",
    "residency:draw_experiment": "studies.residency.steps:draw_experiment",
    "residency_claims:summarise": "studies.residency.claims:summarise",
    # Request logs
    "shards:convert": "studies.inputs:convert_shards",
    # Offload headroom
    "headroom:replay_trace": "studies.headroom.steps:replay_trace",
    "headroom:draw": "studies.headroom.steps:draw",
    "headroom_claims:summarise": "studies.headroom.steps:summarise",
    # Tiered memory
    "tiers:validate": "studies.sizing.steps:validate",
    "tiers:check_servers": "studies.sizing.steps:check_servers",
    "tiers:size_scenario": "studies.sizing.steps:size_scenario",
    "tiers_drawing:draw": "studies.sizing.drawing:draw",
    "tiers_claims:summarise": "studies.sizing.claims:summarise",
    "simulation:check": "studies.sizing.scheduler:check",
    # Fleet plans
    "plans:search_family": "studies.plans.steps:search_family",
    "plans:decide": "studies.plans.steps:decide_plan",
    "plans:summarise": "studies.plans.steps:summarise",
    # Server tests
    "servers:write_load": "studies.servers.steps:write_load",
    "servers:predict": "studies.servers.steps:predict",
    "servers:draw": "studies.servers.steps:draw",
    "servers:summarise": "studies.servers.steps:summarise",
    "servers:measure_training": "studies.servers.measuring:measure_training",
    "servers:seal_prediction": "studies.servers.measuring:seal_prediction",
    "servers:measure_held_out": "studies.servers.measuring:measure_held_out",
    "servers:give_verdict": "studies.servers.measuring:give_verdict",
    # The whole run
    "overview:gather_claims": "studies.overview:gather_claims",
    "overview:write_report": "studies.overview:write_report",
    "receipt:write_receipt": "runner.receipt:write_receipt",
    "receipt:publish": "runner.receipt:publish",
}


def resolve(step_id: str) -> Callable[..., None]:
    found: Callable[..., None] = resolve_name(f"cachecliff.{STEPS[step_id]}")
    return found
