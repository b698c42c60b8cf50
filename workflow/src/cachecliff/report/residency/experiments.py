"""The table of devices by experiments: what was measured, and how to run what still waits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cachecliff.cliff.seal import Inconclusive, Seal
from cachecliff.cliff.verdict import ShownVerdict, Verdict
from cachecliff.evidence import Evidence
from cachecliff.probe.protocol import KINDS
from cachecliff.report.residency.findings import retry_command
from cachecliff.wording import listed

_EXPERIMENTS = {
    "survival": "Survival",
    "pollution": "Kinds of pollution",
    "set-conflict": "Set conflict",
    "step-times": "Step times",
    "byte-true": "Byte-true check",
}
QUESTIONS = {
    "Survival": "How much other traffic does data in the L2 outlive, and does setting a part aside help?",
    "Kinds of pollution": "Do writes, shared reads or reads marked evict-first evict it at another pace?",
    "Set conflict": "Does a set-aside reserve a part of each cache set, or is it one quota?",
    "Step times": "Do prefill, decode and loads from the host take as long as our model predicts?",
    "Byte-true check": "Does a timed read agree with a profiler's count of the bytes that hit?",
}


@dataclass(frozen=True)
class ExperimentRow:
    """`command` would run the experiment, if it has not been measured."""

    device: str
    experiment: str
    test: str
    state: str
    command: str | None


def _row(
    seal: Seal, verdict: ShownVerdict | Inconclusive | None, was_judged: bool, run_name: str
) -> ExperimentRow:
    state, command = "sealed and waiting", None
    if isinstance(verdict, ShownVerdict):
        state = "inconclusive" if verdict.inconclusive else Evidence(verdict.evidence).value
    elif verdict:
        state, command = "failed", retry_command(seal.test, run_name)
    elif was_judged:
        state = "judged earlier"
    else:
        command = (
            f"cachecliff probe --all results/{run_name}/residency/tests/{seal.test}/seal.json -o measured"
        )
    return ExperimentRow(
        str(seal.protocol.model), _EXPERIMENTS[seal.protocol.kind], seal.test, state, command
    )


def table(
    seals: Sequence[Seal],
    judged: Mapping[str, ShownVerdict | Inconclusive],
    earlier: Sequence[Verdict],
    run_name: str,
) -> tuple[ExperimentRow, ...]:
    devices = list(dict.fromkeys(seal.protocol.model for seal in seals))
    in_order = sorted(
        seals, key=lambda seal: (devices.index(seal.protocol.model), KINDS.index(seal.protocol.kind))
    )
    once = {verdict.test for verdict in earlier}
    return tuple(_row(seal, judged.get(seal.test), seal.test in once, run_name) for seal in in_order)


def waiting_note(seals: Sequence[Seal], run_name: str) -> tuple[str, ...]:
    if not seals:
        return ()
    devices = listed([f"the {model}" for model in dict.fromkeys(seal.protocol.model for seal in seals)])
    how_many = (
        "One experiment is sealed and waits"
        if len(seals) == 1
        else f"{len(seals)} experiments are sealed and wait"
    )
    return (
        f"{how_many} for {devices}. On such a device, run `cachecliff probe --all results/{run_name} -o DIR`, "
        "and then name DIR under `residency.measured` in the config.",
    )
