"""Which campaigns, fits and tests the residency config calls for."""

from collections.abc import Mapping
from itertools import takewhile

from cachecliff.cliff.anchors import ANCHORS
from cachecliff.cliff.laws import LAWS
from cachecliff.errors import InputError, naming, unknown_name
from cachecliff.probe.kinds import parse_protocol
from cachecliff.records import Json
from cachecliff.studies.residency.config import CampaignEntry, DeviceEntry, ResidencyConfig, SealedTest

# Devices are sealed with these. The list is not read from LAWS, so that a new law changes no seal.
DEVICE_LAWS = (
    *("ratio-published", "ratio", "bytes-published", "bytes", "capacity", "effective-capacity"),
    *("lru", "lru-copied-reads", "lru-copied", "lru-whole", "lru-copied-reads-whole", "lru-copied-whole"),
)


class Design:
    """`collected` has the file of each test that was measured by `probe --all`."""

    def __init__(self, residency: Json, cluster: Json | None = None) -> None:
        self.config, self.cluster = ResidencyConfig.parse(residency, "residency"), cluster or {}
        self.campaigns, self.tests = dict(self.config.campaigns), dict(self.config.tests)
        self.collected: Mapping[str, str] = {}
        for name, device in self.config.devices.items():
            self._seal_for(name, device)

    def _seal_for(self, name: str, device: DeviceEntry) -> None:
        for kind, keys in device.experiments.items():
            # A config written before this device was in the default study may use the id for a test of its own.
            if (test := f"{name}-{kind}") in self.campaigns or test in self.tests:
                continue
            protocol = keys | {
                "kind": kind,
                "device": "cuda",
                "model": device.model,
                "l2_bytes": device.l2_bytes,
            }
            self.campaigns[test] = CampaignEntry(role="held-out", protocol=protocol, seal_only=True)
            self.tests[test] = SealedTest(
                training=(ANCHORS,),
                held_out=test,
                laws=DEVICE_LAWS if kind == "survival" else (),
                steps_of=device.steps_of if kind == "step-times" else None,
            )

    @property
    def training_campaigns(self) -> list[str]:
        return [name for name, campaign in self.campaigns.items() if campaign.role == "training"]

    @property
    def fits(self) -> list[str]:
        return sorted({ANCHORS, *map(self.training, self.tests)})

    @property
    def sealed_ahead(self) -> list[str]:
        """The tests that need no measurement to be sealed, and wait for their device. One job seals them all."""
        waiting = (test for test in self.tests if self.campaigns[self.held_out(test)].seal_only)
        return [test for test in waiting if self.training(test) == ANCHORS]

    @property
    def attempted(self) -> list[str]:
        """The tests that go on past their seal."""
        return [
            test
            for test, entry in self.tests.items()
            if self.files_of(test)
            or self.is_live(entry.held_out)
            or not self.campaigns[entry.held_out].seal_only
        ]

    def probed(self, with_curves: bool) -> list[str]:
        """The tests with raw data to draw: survival curves, or the result of another experiment."""
        return [
            test
            for test in self.attempted
            if not self.reported(campaign := self.held_out(test))
            and with_curves == ("unprotected" in self.protocol(campaign)["arms"])
        ]

    @property
    def live(self) -> dict[str, str]:
        """The campaign of each test and training campaign that takes a job."""
        tests = {test: self.held_out(test) for test in self.tests if test not in self.collected}
        campaigns = {name: name for name in self.training_campaigns} | tests
        return {subject: campaign for subject, campaign in campaigns.items() if self.is_live(campaign)}

    def training(self, test: str) -> str:
        """The name of the test's fit. Tests with the same training inputs share one."""
        return "+".join(sorted(self.tests[test].training))

    def measured(self, fit: str) -> list[str]:
        return [name for name in fit.split("+") if name != ANCHORS]

    def held_out(self, test: str) -> str:
        return self.tests[test].held_out

    def design(self, test: str) -> Json:
        """The parameters of the test's prediction."""
        entry = self.tests[test]
        return {
            "test": test,
            "protocol": self.protocol(entry.held_out),
            "laws": entry.laws,
            "band_share": entry.band,
            "name_estimators": entry.estimator == "own",
            "steps_of": entry.steps_of,
        }

    def frozen_steps(self, tests: list[str]) -> list[str]:
        return [self.config.step_times] if any(self.tests[test].steps_of for test in tests) else []

    def sharing_before(self, test: str) -> list[str]:
        """The earlier tests on reported figures. They go first, so that which one saw a figure first is no race."""
        earlier, figures = takewhile(test.__ne__, self.attempted), self.reported(self.held_out(test))
        return [other for other in earlier if figures and self.reported(self.held_out(other))]

    def protocol(self, campaign: str) -> Json:
        place = "campaigns." if campaign in self.config.campaigns else "devices, experiment "
        with naming(f"residency.{place}{campaign}"):
            return parse_protocol(self.campaigns[campaign].protocol).to_json()

    def imported(self, campaign: str) -> list[str]:
        return [name] if (name := self.campaigns[campaign].measurement) else []

    def files_of(self, test: str) -> list[str]:
        """The test's imported measurement: the one that its campaign names, or else a folder's."""
        return self.imported(self.held_out(test)) or (
            [self.collected[test]] if test in self.collected else []
        )

    def reported(self, campaign: str) -> list[str]:
        return [name] if (name := self.campaigns[campaign].reported) else []

    def asked_of(self, campaign: str) -> DeviceEntry | None:
        """The device whose `measure` key sets this sealed campaign going."""
        entry = self.campaigns[campaign]
        given = entry.protocol.get("model"), entry.protocol.get("l2_bytes")
        for device in self.config.devices.values() if entry.seal_only else ():
            if given == (device.model, device.l2_bytes) and self.protocol(campaign)["kind"] in device.measure:
                return device
        return None

    def is_live(self, campaign: str) -> bool:
        waits = self.campaigns[campaign].seal_only and not self.asked_of(campaign)
        return not (self.imported(campaign) or self.reported(campaign) or waits)

    def job(self, campaign: str) -> Json:
        """The campaign's own settings over its device's, over the cluster's. Empty if it has no job."""
        settings = dict(self.cluster)
        for entry in (self.asked_of(campaign), self.campaigns[campaign]):
            settings |= entry.job.model_dump(mode="json", exclude_none=True) if entry and entry.job else {}
        return settings if self.is_live(campaign) else {}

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
            with naming(f"residency.tests.{test}"):
                self._check_test(test)
        if (test := self.config.replay) not in self.attempted or not self.reported(self.held_out(test)):
            raise InputError(f"residency.replay: {test!r} must be a test whose campaign has `reported`.")

    def _check_campaign(self, name: str) -> None:
        campaign, protocol = self.campaigns[name], self.protocol(name)
        fault = None
        if campaign.measurement and campaign.reported:
            fault = "give `measurement` or `reported`, not both"
        elif campaign.job and campaign.job.gpu_type and protocol["device"] != "cuda":
            fault = "`job.gpu_type` needs a protocol with `device: cuda`"
        elif campaign.role == "training":
            if name in {ANCHORS, *self.tests}:
                fault = "a training campaign cannot share its id with a test or with `anchors`"
            elif campaign.reported or campaign.seal_only or protocol["kind"] != "survival":
                fault = "a training campaign is a survival protocol, measured live or imported"
        elif name not in map(self.held_out, self.tests):
            fault = f"no test names it, so nothing would be sealed. Add one with `held_out: {name}`"
        elif campaign.reported and protocol["kind"] != "survival":
            fault = "`reported` figures are half-survival points, so they need a survival protocol"
        if fault:
            raise InputError(f"residency.campaigns.{name}: {fault}.")

    def _check_test(self, name: str) -> None:
        test = self.tests[name]
        held_out = [campaign for campaign in self.campaigns if campaign not in self.training_campaigns]
        for given in test.training:
            if given in held_out:
                raise InputError(f"{given!r} is held out, so it cannot train a fit.")
            if given not in {ANCHORS, *self.training_campaigns}:
                raise unknown_name("training input", given, [ANCHORS, *self.training_campaigns])
        if test.held_out not in held_out:
            raise unknown_name("held-out campaign", test.held_out, held_out)
        for law in test.laws:
            if law not in LAWS:
                raise unknown_name("law", law, LAWS)
        protocol = self.protocol(test.held_out)
        if test.steps_of and protocol["kind"] != "step-times":
            raise InputError("`steps_of` needs a campaign with `kind: step-times`.")
        training = [self.protocol(campaign) for campaign in self.measured(self.training(name))]
        trained = {one["device"] for one in training}
        if len({one.get("timing") for one in (*training, protocol) if one["device"] == "cpu"}) > 1:
            raise InputError("its CPU campaigns differ in `timing`, so their curves cannot be compared.")
        if not (protocol["model"] and protocol["l2_bytes"]) and protocol["device"] not in trained:
            raise InputError(f"the protocol of {test.held_out!r} needs `model` and `l2_bytes`, to be sealed.")
