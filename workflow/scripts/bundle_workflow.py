"""A build hook that puts the workflow inside the wheel, laid out as in the checkout."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLED = (
    "Snakefile",
    "config",
    "envs",
    "profiles",
    "resources",
    "workflow/report",
    "workflow/rules",
    "workflow/schemas",
    "workflow/scripts/step.py",
    # For `fetch published`, and for a run to compare itself with.
    "results/published",
    "receipts/published",
)


class BundleWorkflow(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            build_data["force_include"] |= {name: f"cachecliff/bundled/{name}" for name in BUNDLED}
