"""A run as one ZIP archive with RO-Crate 1.1 metadata. Equal runs give equal bytes."""

import shutil
import stat
import zipfile
from pathlib import Path
from urllib.parse import quote

from cachecliff.files import json_bytes
from cachecliff.receipts.checks import Check
from cachecliff.receipts.integrity import refuse_unlisted
from cachecliff.receipts.manifest import MANIFEST, Manifest
from cachecliff.receipts.snapshot import Snapshot

METADATA = "ro-crate-metadata.json"


def _parts(files: Snapshot) -> list[str]:
    return files.under(files.receipt("")) + files.under(files.result(""))


def metadata(files: Snapshot, manifest: Manifest) -> bytes:
    """It follows from the run alone, which is how `verify` covers it. Changing it takes a new format version."""
    parts = [
        {
            "@id": quote(name),
            "@type": "File",
            "contentSize": str(files.sizes[name]),
            "identifier": f"sha256:{files.sha256(name)}",
        }
        for name in _parts(files)
    ]
    descriptor = {
        "@id": METADATA,
        "@type": "CreativeWork",
        "conformsTo": {"@id": "https://w3id.org/ro/crate/1.1"},
        "about": {"@id": "./"},
    }
    dataset = {
        "@id": "./",
        "@type": "Dataset",
        "name": f"cachecliff run {files.run}",
        "description": "The results of a cachecliff study and their receipts. `cachecliff verify` checks them.",
        "identifier": f"sha256:{files.sha256(files.receipt(MANIFEST))}",
        "additionalType": "urn:cachecliff:bundle:v1",
        "datePublished": manifest.predicate.environment.time,
        "license": "As stated where this bundle is published.",
        "hasPart": [{"@id": part["@id"]} for part in parts],
    }
    return json_bytes(
        {"@context": "https://w3id.org/ro/crate/1.1/context", "@graph": [descriptor, dataset, *parts]}
    )


def _member(name: str, size_bytes: int) -> zipfile.ZipInfo:
    """Undated and uncompressed: compressed bytes differ between builds of zlib."""
    member = zipfile.ZipInfo(name)
    member.create_system, member.external_attr, member.file_size = 3, (stat.S_IFREG | 0o644) << 16, size_bytes
    return member


def write_bundle(files: Snapshot, manifest: Manifest, output: Path) -> None:
    described = metadata(files, manifest)
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(_member(METADATA, len(described)), described)
        for name in _parts(files):
            with files.open(name) as source, archive.open(_member(name, files.sizes[name]), "w") as target:
                shutil.copyfileobj(source, target)


def check_bundle(check: Check, files: Snapshot, manifest: Manifest) -> None:
    refuse_unlisted(check, files.under(""), {METADATA, *_parts(files)})
    with check.reading(METADATA):
        check.require(
            files.read(METADATA) == metadata(files, manifest), METADATA, "it does not describe these files"
        )
    check.summary = "The RO-Crate metadata describes this run, and the archive holds nothing else."
