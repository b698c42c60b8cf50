"""Which campaigns, fits and tests the residency config calls for."""

from typing import Any

from cachecliff.cliff.laws import LAWS
from cachecliff.errors import InputError, unknown_name
from cachecliff.probe.protocol import Protocol

ANCHORS = "anchors"


class Plan:
    def __init__(self, residency: dict[str, Any], cluster: dict[str, str] | None = None) -> None:
        self.cluster = cluster or {}
        self.anchors: str = residency["anchors"]
        self.replay: str = residency["replay"]
        self.campaigns: dict[str, dict[str, Any]] = residency["campaigns"]
        self.tests: dict[str, dict[str, Any]] = residency["tests"]

    @property
    def training_campaigns(self) -> list[str]:
        return [name for name, campaign in self.campaigns.items() if campaign["role"] == "training"]

    @property
    def fits(self) -> list[str]:
        return sorted({ANCHORS, *map(self.training, self.tests)})

    @property
    def attempted(self) -> list[str]:
        """The tests that go on past their seal."""
        campaigns = {test: self.campaigns[self.held_out(test)] for test in self.tests}
        return [
            test
            for test, campaign in campaigns.items()
            if "measurement" in campaign or not campaign["seal_only"]
        ]

    @property
    def probed(self) -> list[str]:
        """The tests with raw curves to draw."""
        return [test for test in self.attempted if not self.reported(self.held_out(test))]

    @property
    def live(self) -> dict[str, str]:
        """The campaign of each test and training campaign that takes a job."""
        campaigns = {name: name for name in self.training_campaigns} | {
            t: self.held_out(t) for t in self.tests
        }
        return {subject: campaign for subject, campaign in campaigns.items() if self.is_live(campaign)}

    def training(self, test: str) -> str:
        """The name of the test's fit. Tests with the same training inputs share one."""
        return "+".join(sorted(self.tests[test]["training"]))

    def measured(self, fit: str) -> list[str]:
        return [name for name in fit.split("+") if name != ANCHORS]

    def held_out(self, test: str) -> str:
        return str(self.tests[test]["held_out"])

    def protocol(self, campaign: str) -> dict[str, Any]:
        try:
            return Protocol.from_json(self.campaigns[campaign]["protocol"]).to_json()
        except InputError as error:
            raise InputError(f"residency.campaigns.{campaign}: {error}") from None

    def imported(self, campaign: str) -> list[str]:
        return [name] if (name := self.campaigns[campaign].get("measurement")) else []

    def reported(self, campaign: str) -> list[str]:
        return [name] if (name := self.campaigns[campaign].get("reported")) else []

    def is_live(self, campaign: str) -> bool:
        return not (
            self.imported(campaign) or self.reported(campaign) or self.campaigns[campaign]["seal_only"]
        )

    def job(self, campaign: str) -> dict[str, Any]:
        """The campaign's own settings over the cluster's. Empty if it has no job."""
        return self.cluster | self.campaigns[campaign].get("job", {}) if self.is_live(campaign) else {}

    def needs_gpu(self, campaign: str) -> bool:
        return self.is_live(campaign) and self.protocol(campaign)["device"] == "cuda"

    def needs_quiet(self, campaign: str, on_slurm: bool) -> bool:
        """Whether the campaign is timed on this machine, so that no other rule may run beside it."""
        return self.is_live(campaign) and not on_slurm

    def check(self) -> None:
        """What a schema cannot say: the ids refer to each other rightly."""
        for campaign in self.campaigns:
            self._check_campaign(campaign)
        for test in self.tests:
            try:
                self._check_test(test)
            except InputError as error:
                raise InputError(f"residency.tests.{test}: {error}") from None
        if self.replay not in self.attempted or not self.reported(self.held_out(self.replay)):
            raise InputError(
                f"residency.replay: {self.replay!r} must be a test whose campaign has `reported`."
            )

    def _check_campaign(self, name: str) -> None:
        campaign, kind = self.campaigns[name], self.protocol(name)["kind"]
        fault = None
        if self.imported(name) and self.reported(name):
            fault = "give `measurement` or `reported`, not both"
        elif "gpu_type" in campaign.get("job", {}) and self.protocol(name)["device"] != "cuda":
            fault = "`job.gpu_type` needs a protocol with `device: cuda`"
        elif campaign["role"] == "training":
            if name in {ANCHORS, *self.tests}:
                fault = "a training campaign cannot share its id with a test or with `anchors`"
            elif self.reported(name) or campaign["seal_only"] or kind != "survival":
                fault = "a training campaign is a survival protocol, measured live or imported"
        elif name not in map(self.held_out, self.tests):
            fault = f"no test names it, so nothing would be sealed. Add one with `held_out: {name}`"
        elif kind == "set-conflict" and self.is_live(name):
            fault = "the set-conflict probe has no kernel yet. Keep `seal_only: true`"
        if fault:
            raise InputError(f"residency.campaigns.{name}: {fault}.")

    def _check_test(self, name: str) -> None:
        test = self.tests[name]
        held_out = [campaign for campaign in self.campaigns if campaign not in self.training_campaigns]
        for given in test["training"]:
            if given in held_out:
                raise InputError(f"{given!r} is held out, so it cannot train a fit.")
            if given not in {ANCHORS, *self.training_campaigns}:
                raise unknown_name("training input", given, [ANCHORS, *self.training_campaigns])
        if test["held_out"] not in held_out:
            raise unknown_name("held-out campaign", test["held_out"], held_out)
        for law in test["laws"]:
            if law not in LAWS:
                raise unknown_name("law", law, LAWS)
        protocol = self.protocol(test["held_out"])
        trained = {self.protocol(campaign)["device"] for campaign in self.measured(self.training(name))}
        if not (protocol["model"] and protocol["l2_bytes"]) and protocol["device"] not in trained:
            raise InputError(
                f"the protocol of {test['held_out']!r} needs `model` and `l2_bytes`, to be sealed."
            )
