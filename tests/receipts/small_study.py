"""A small whole run, made by the real steps in this process, and the means to forge one."""

import json
import shutil

from cachecliff.files import json_bytes, sha256_bytes, sha256_file
from cachecliff.probe.kinds import parse_protocol
from cachecliff.probe.measurement import write_measurement
from cachecliff.receipts import ledger, manifest, store
from cachecliff.receipts.layout import StudyRun
from cachecliff.records import encode
from cachecliff.runner import receipt
from cachecliff.runner.home import HOME
from cachecliff.runner.step import Call, run_step
from probe.simulated import simulated_measurement

CPU = {"device": "cpu", "levels": [0, 0.2, 0.4, 0.6, 0.8, 1, 2], "repeats": 7}
PROTOCOLS = {
    "training": CPU | {"blobs": [0.5]},
    "cpu": CPU | {"blobs": [0.25, 1]},
    "replay": {"device": "cuda", "model": "NVIDIA L40S", "l2_bytes": 96_000_000, "blobs": [0.2625, 0.5, 1]},
    "later": {"device": "cuda", "model": "NVIDIA L40S", "l2_bytes": 96 * 2**20},
}
PROTOCOLS["renamed"] = PROTOCOLS["replay"]
RESOURCES = ("anchors.csv", "reported/laws.yaml", "reported/l40s.csv")


def protocol(name):
    return parse_protocol(PROTOCOLS[name]).to_json()


class SmallStudy:
    """Three tests: `replay` on reported figures, `cpu` on synthetic timings, and `later`, which is only sealed."""

    def __init__(self, root, timestamp_url=None):
        self.run, self.timestamp_url = StudyRun(root, "local"), timestamp_url
        self.anchors, self.laws, self.reported = (root / "resources" / name for name in RESOURCES)
        (root / "resources" / "reported").mkdir(parents=True, exist_ok=True)
        for name in RESOURCES:
            if not (root / "resources" / name).exists():
                shutil.copy(HOME / "resources" / name, root / "resources" / name)

    def staged(self, name):
        return self.run.staged.results / f"residency/{name}.json"

    def step(self, function, inputs, output, name, mark="exact", **parameters):
        files = {
            key: list(map(str, given)) if isinstance(given, list) else str(given)
            for key, given in inputs.items()
        }
        run_step(self.run, Call(function, parameters, mark), files, {output: str(self.staged(name))})

    def simulate(self, name, halves, seal=None, noise=0.02):
        path = self.run.root / f"{name}-probe.json"
        wanted = store.get_json(self.run, seal)["protocol"] if seal else protocol(name)
        made = simulated_measurement(parse_protocol(wanted), "Some CPU", halves, seal=seal, noise=noise)
        write_measurement(path, made)
        return path

    def train(self, noise=0.02):
        given = {"imported": [self.simulate("training", [0.6], noise=noise)]}
        details = {"campaign": "training", "protocol": protocol("training"), "job": {}}
        self.step("campaigns:measure_training", given, "measurement", "training/training", **details)
        self.fit("training", measurements=[self.staged("training/training")])

    def fit(self, name, anchors=(), measurements=()):
        given = {"anchors": list(anchors), "measurements": list(measurements)}
        self.step("training:fit_training", given, "fit", f"fits/{name}", "tolerance")

    def seal(self, test, band_share=0.1):
        given = {
            "fit": self.staged("fits/training" if test == "cpu" else "fits/anchors"),
            "published_laws": self.laws,
        }
        details = {
            "test": test,
            "protocol": protocol(test),
            "laws": ["ratio", "capacity"],
            "band_share": band_share,
        }
        self.step("prediction:predict", given, "prediction", f"tests/{test}/prediction", **details)
        given = {"prediction": self.staged(f"tests/{test}/prediction")}
        self.step(
            "prereg:seal_prediction", given, "seal", f"tests/{test}/seal", timestamp_url=self.timestamp_url
        )
        return sha256_file(self.staged(f"tests/{test}/seal"))

    def judge(self, test, imported=()):
        sealed = {"seal": self.staged(f"tests/{test}/seal")}
        given = sealed | {
            "imported": list(imported),
            "reported": [self.reported] * (test in ("replay", "renamed")),
        }
        self.step(
            "campaigns:measure_held_out", given, "measurement", f"tests/{test}/measurement", test=test, job={}
        )
        given = sealed | {"measurement": self.staged(f"tests/{test}/measurement")}
        self.step("prereg:give_verdict", given, "verdict", f"tests/{test}/verdict")

    def publish(self):
        results = sorted(path for path in self.run.staged.results.rglob("*") if path.is_file())
        receipt.write_receipt(run=self.run, results=results, config={"name": "local"})
        receipt.publish(run=self.run, results=results, receipt=self.run.staged.manifest)

    def make(self):
        self.fit("anchors", [self.anchors])
        self.train()
        seals = {test: self.seal(test) for test in ("replay", "cpu", "later")}
        self.judge("replay")
        self.judge("cpu", [self.simulate("cpu", [0.75, 0.1], seals["cpu"])])
        self.publish()
        return self


class Forgery:
    """Edit a run as its owner could, then `issue` it with every digest, link and list put right."""

    def __init__(self, run):
        self.run = run
        self.statement = json.loads(run.manifest.read_bytes())
        self.predicate = self.statement["predicate"]
        self.entries = [encode(entry) for entry in ledger.read(run)]

    def entry(self, kind, subject):
        return next(entry for entry in self.entries if (entry["kind"], entry["subject"]) == (kind, subject))

    def step(self, result):
        return next(
            step for step in self.predicate["steps"] if any(o["name"] == result for o in step["outputs"])
        )

    def result(self, name):
        return json.loads((self.run.results / name).read_bytes())

    def replace(self, name, content):
        data = content if isinstance(content, bytes) else json_bytes(content)
        (self.run.results / name).write_bytes(data)
        for step in self.predicate["steps"]:
            for file in step["inputs"] + step["outputs"]:
                if file["name"] == name:
                    file["sha256"] = sha256_bytes(data)
        for subject in self.statement["subject"]:
            if subject["name"] == f"results/{self.run.name}/{name}":
                subject["digest"]["sha256"] = sha256_bytes(data)

    def put(self, content):
        return store.put(self.run, content if isinstance(content, bytes) else json_bytes(content))

    def issue(self):
        shutil.rmtree(self.run.ledger)
        self.run.ledger.mkdir()
        previous = None
        for index, entry in enumerate(self.entries, start=1):
            data = json_bytes(entry | {"index": index, "previous": previous})
            (self.run.ledger / ledger.file_name(index)).write_bytes(data)
            previous = sha256_bytes(data)
        self.predicate["ledger"] = {"entries": len(self.entries), "head": previous}
        self.predicate["objects"] = store.digests(self.run)
        (self.run.receipts / "SHA256SUMS").write_bytes(
            manifest.checksum_list(
                {one["name"]: one["digest"]["sha256"] for one in self.statement["subject"]}
            )
        )
        self.write_manifest()

    def write_manifest(self):
        self.run.manifest.write_bytes(json_bytes(self.statement))
        covered = [
            path for path in (self.run.manifest, self.run.receipts / manifest.SIGNATURE) if path.exists()
        ]
        digests = {path.relative_to(self.run.root).as_posix(): sha256_file(path) for path in covered}
        (self.run.receipts / "manifest.sha256").write_bytes(manifest.checksum_list(digests))
