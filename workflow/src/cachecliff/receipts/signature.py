"""The signature on a manifest, made and checked by `ssh-keygen -Y`. The manifest covers everything else."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cachecliff.errors import InputError
from cachecliff.files import replacing, sha256_bytes, write_whole
from cachecliff.receipts.checks import Check
from cachecliff.receipts.layout import StudyRun
from cachecliff.receipts.manifest import MANIFEST, OWN_SUMS, SIGNATURE, checksum_list
from cachecliff.receipts.snapshot import Snapshot
from cachecliff.wording import counted

# Keeps a signature that the same key made for git, say, from passing as one on a manifest.
NAMESPACE = "cachecliff"
_PUBLIC_KEY = re.compile(r"(ssh|ecdsa|sk)-\S+\s+AAAA\S+")


def _ssh_keygen(*arguments: str | Path, message: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    if not shutil.which("ssh-keygen"):
        raise InputError("signatures need ssh-keygen. Install the OpenSSH client, 8.2 or later.")
    return subprocess.run(["ssh-keygen", "-Y", *arguments], input=message, capture_output=True, check=False)


def signer(manifest: bytes, signature: bytes, allowed_signers: str | None = None) -> str | None:
    """The fingerprint of the key that signed these bytes, if it did, and if it is among the allowed ones."""
    with tempfile.TemporaryDirectory() as scratch:
        signed, allowed = Path(scratch, "signature"), Path(scratch, "allowed")
        signed.write_bytes(signature)
        commands: list[tuple[str | Path, ...]] = [("check-novalidate",)]
        if allowed_signers is not None:
            allowed.write_text(allowed_signers, encoding="utf-8")
            names = _ssh_keygen("find-principals", "-f", allowed, "-s", signed).stdout.decode().splitlines()
            commands = [("verify", "-f", allowed, "-I", name) for name in names]
        for command in commands:
            done = _ssh_keygen(*command, "-n", NAMESPACE, "-s", signed, message=manifest)
            if done.returncode == 0:
                return done.stdout.decode().split()[-1]
    return None


def read_trusted_keys(paths: Sequence[Path]) -> str:
    """Public keys, or OpenSSH allowed-signers files, as one allowed-signers file."""
    lines = []
    for path in paths:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        keys = [line.strip() for line in text.splitlines() if _PUBLIC_KEY.search(line.partition("#")[0])]
        if not keys:
            raise InputError(f"{path}: no OpenSSH public key in it. Give the signer's .pub file.")
        lines += [f"trusted {key}" if _PUBLIC_KEY.match(key) else key for key in keys]
    return "\n".join(lines) + "\n"


def own_sums(run: StudyRun, manifest: bytes, signature: bytes | None) -> bytes:
    covered = {MANIFEST: manifest} | ({SIGNATURE: signature} if signature else {})
    digests = {f"receipts/{run.name}/{name}": sha256_bytes(data) for name, data in covered.items()}
    return checksum_list(digests)


def sign(run: StudyRun, manifest: bytes, key: Path) -> str:
    """Sign in place of any earlier signature. Returns the key's fingerprint."""
    # Through standard input, because ssh-keygen keeps an existing signature file and still exits 0.
    done = _ssh_keygen("sign", "-n", NAMESPACE, "-f", key.absolute(), message=manifest)
    fingerprint = signer(manifest, done.stdout) if done.returncode == 0 else None
    if not fingerprint:
        said = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        raise InputError(f"{key}: ssh-keygen could not sign with it ({said}). Give an OpenSSH private key.")
    with replacing(run.receipts / SIGNATURE) as partial:
        partial.write_bytes(done.stdout)
        write_whole(run.receipts / OWN_SUMS, own_sums(run, manifest, done.stdout))
    return fingerprint


def still_valid(run: StudyRun, manifest: bytes) -> bytes | None:
    """The run's signature, if it is on this manifest."""
    path = run.receipts / SIGNATURE
    is_valid = path.exists() and shutil.which("ssh-keygen") and signer(manifest, path.read_bytes())
    return path.read_bytes() if is_valid else None


def check_signature(check: Check, files: Snapshot, allowed_signers: str | None, later_entries: int) -> None:
    name, required = files.receipt(SIGNATURE), allowed_signers is not None
    if name not in files.sizes:
        check.require(not required, name, "missing. A signature by a trusted key is required")
        check.unknown.append("The run is not signed, so nothing here shows who made it.")
        return
    if not required and not shutil.which("ssh-keygen"):
        check.unknown.append("The run has a signature, which cannot be checked without ssh-keygen.")
        return
    with check.reading(name):
        manifest, signature = files.read(files.receipt(MANIFEST)), files.read(name)
        if not (fingerprint := signer(manifest, signature)):
            check.failures.append(f"{name}: not a signature on this manifest.")
        elif not required:
            check.unknown.append(f"Signed by the key {fingerprint}. Give --key to say whether you trust it.")
        else:
            trusted = signer(manifest, signature, allowed_signers)
            check.require(trusted, name, f"signed by {fingerprint}, which is not a key that you trust")
            later = f"it does not cover the ledger's last {counted(later_entries, 'entry')}"
            check.require(not later_entries, name, later)
            check.summary = f"Signed by the trusted key {fingerprint}."
