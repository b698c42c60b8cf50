from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli._run_options import Folder
from cachecliff.cli.verify import PublishedName


def sign(
    key: Annotated[
        Path, typer.Option(help="Your OpenSSH private key, or the public half of one in ssh-agent.")
    ],
    folder: Folder = Path(),
    name: PublishedName = None,
) -> None:
    """Sign a run's manifest with your own key.

    The run is verified first. A later run that makes a new manifest drops the signature, so sign last.

    \b
    Example:
      cachecliff sign --name local --key ~/.ssh/id_ed25519
    """
    from cachecliff import CachecliffError, InputError
    from cachecliff.receipts import signature
    from cachecliff.receipts.layout import StudyRun, default_run
    from cachecliff.receipts.manifest import MANIFEST
    from cachecliff.receipts.verify import verified
    from cachecliff.runner.launch import folder_lock
    from cachecliff.runner.receipt import finish_swap
    from cachecliff.studies.audit import CHECKS

    if folder.is_file():
        raise InputError(f"{folder} is not a folder. Sign the run in its study's folder, then bundle it.")
    if (run := StudyRun(folder, name or default_run(folder))).incoming_receipts.exists():
        # A kill came during the run's last step, unless that step is still at work.
        with folder_lock(folder):
            finish_swap(run)
    with verified(folder, name, CHECKS) as history:
        files = history.files
        if history.entries != history.covered:
            raise CachecliffError(f"{run.ledger} has grown past the manifest. Finish a run, then sign.")
        fingerprint = signature.sign(run, files.read(files.receipt(MANIFEST)), key.expanduser())
    print(f"Signed {run.manifest} with the key {fingerprint}.")
