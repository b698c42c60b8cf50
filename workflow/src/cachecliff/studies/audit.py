"""The checks that `verify` makes on behalf of the studies that seal predictions."""

from functools import partial

from cachecliff.cliff import audit as residency
from cachecliff.receipts import ledger
from cachecliff.receipts.checks import Check
from cachecliff.receipts.history import Checks, History
from cachecliff.receipts.ledger import Entry
from cachecliff.studies.servers import audit as servers


def _of_each_study(check_id: str, check: Check, history: History) -> None:
    for study in (residency, servers):
        study.CHECKS[check_id](check, history)
    if check_id == "copies":
        for entry in ledger.select(history.entries, Entry):
            check.require(entry.study in ("", "server"), history.place(entry), "it belongs to no known study")


def is_ledger_copy(result: str) -> bool:
    return residency.is_ledger_copy(result) or servers.is_ledger_copy(result)


CHECKS: Checks = {check_id: partial(_of_each_study, check_id) for check_id in residency.CHECKS}
