"""Write a stored sample of today's formats: PYTHONPATH=tests python tests/receipts/make_sample.py v2

It is a bundle of a small run with every kind of ledger entry, and the public halves of its throw-away keys.
Its CPU timings are synthetic.
"""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from cachecliff.receipts import ledger, store
from cachecliff.receipts.ledger import AttemptEntry, Request
from cachecliff.receipts.seal import amend
from receipts.authority import make_key, serving
from receipts.small_study import SmallStudy


def main(version):
    samples = Path(__file__).parent / "samples"
    if (samples / f"{version}.zip").exists():
        sys.exit(f"{version} has its sample, and released samples never change.")
    samples.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, serving(Path(scratch, "authority")) as authority:
        study, key = SmallStudy(Path(scratch, "study"), authority.url).make(), make_key(Path(scratch, "key"))
        seal = study.seal("later")
        request = Request("later", store.get_json(study.run, seal)["protocol"]).digest
        attempt = partial(AttemptEntry, subject="later", seal=seal, request=request, attempt=1)
        with ledger.writing(study.run) as book:
            book.add(attempt(state="started"))
            book.add(attempt(state="submitted", job="1"))
            book.add(attempt(state="failed", reason="a sample failure"))
            book.add(attempt(state="retry"))
        amend(study.run, "replay", "a sample amendment")
        study.seal("replay", band_share=0.2)
        study.judge("replay")
        study.publish()
        for command in (["sign", "--key", key.private], ["bundle", "-o", samples / f"{version}.zip"]):
            run = ["--dir", study.run.root, "--name", "local"]
            subprocess.run([sys.executable, "-m", "cachecliff", *command, *run], check=True)
        shutil.copy(key.public, samples / f"{version}.pub")
        shutil.copy(authority.root, samples / f"{version}-root.pem")


if __name__ == "__main__":
    main(*sys.argv[1:])
