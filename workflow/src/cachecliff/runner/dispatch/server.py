"""A real server as a job's instrument: start it if asked to, have aiperf replay a load, and keep what aiperf wrote."""

import http.client
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from cachecliff.calibration.benchmarks import Benchmark, aiperf, benchmarks_in, documents_in, prometheus
from cachecliff.calibration.benchmarks.benchmark import at
from cachecliff.calibration.verdict import Joined, Tolerances, doubts_of, join
from cachecliff.errors import CachecliffError, InputError
from cachecliff.files import json_bytes, read_as, read_json, sha256_bytes, sha256_file, write_whole
from cachecliff.receipts.checks import printable
from cachecliff.records import Digest, Document, Json, decode, decode_input, encode
from cachecliff.runner.dispatch.job import JOB, MEASUREMENT, PROTOCOL, Instrument, Job, Taken

LOAD, EXPORT = "load.jsonl", "export.jsonl"
_KEY = "CACHECLIFF_SERVER_KEY"
_STOP_WITHIN_S, _CLIENT_START_S = 30, 900
# Standard input closes when the job dies, however it dies, and that ends all that these lines started.
_GUARDED = f"""exec 3<&0 </dev/null
( {{ read -r _ <&3; trap "" TERM; kill -TERM 0; sleep {_STOP_WITHIN_S}; kill -KILL 0; }} >/dev/null 2>&1 & )
exec 3<&-
set -e
%s
for job in $(jobs -p); do wait "$job"; done"""
_FAILURES = {
    "gave no answer in time": "timeout|timed out",
    "refused the connection": "connector|refused",
    "dropped the connection": "disconnect|reset|payload|broke off|closed|broken",
}


@dataclass(frozen=True)
class Connection:
    """How a job reaches its server. None of it is sealed, so a server may move between attempts."""

    endpoint: str
    start_timeout_s: float
    request_timeout_s: float
    start: tuple[str, ...] = ()
    served_model: str | None = None
    tokenizer: str | None = None
    key_variable: str | None = None

    @property
    def url(self) -> str:
        return self.endpoint.rstrip("/").removesuffix("/v1")

    @property
    def key(self) -> str:
        if self.key_variable and not os.environ.get(self.key_variable, "").strip():
            raise InputError(f"the variable {self.key_variable} is not set. Export the server's key in it.")
        key = os.environ[self.key_variable].strip() if self.key_variable else ""
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"the variable {self.key_variable} holds characters that no key can have.")
        return key

    def without_key(self, text: str) -> str:
        """A server may repeat the key in an error."""
        for spelling in {self.key, json.dumps(self.key)[1:-1]} - {""}:
            text = text.replace(spelling, "KEY")
        return text

    def ask(self, path: str, body: Json | None = None) -> tuple[int, str]:
        """Straight to the endpoint: no proxy or redirect gets the key."""
        place = urlsplit(self.url)
        kind = http.client.HTTPSConnection if place.scheme == "https" else http.client.HTTPConnection
        link = kind(place.netloc, timeout=self.request_timeout_s if body else min(self.request_timeout_s, 30))
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {self.key}"} if self.key else {}
        )
        try:
            link.request(
                "POST" if body else "GET", place.path + path, json.dumps(body) if body else None, headers
            )
            answer = link.getresponse()
            return answer.status, self.without_key(answer.read(1 << 24).decode(errors="replace"))
        except (OSError, http.client.HTTPException) as error:
            return 0, f"{type(error).__name__}: {error}"
        finally:
            link.close()


@dataclass(frozen=True)
class ServerMeasurement(Document):
    """`export` is aiperf's own file. An `inconclusive` run says nothing of any prediction, and may be made again."""

    KIND = "server-measurement"
    evidence: str
    seal: Digest | None
    protocol: Json
    inconclusive: str | None
    export: Digest
    aiperf: str
    scraped: prometheus.Scraped | None


def read_export(text: str) -> Benchmark:
    (found,) = benchmarks_in(documents_in(text, EXPORT) or [], Path(EXPORT))
    return found


def load_rows(load: Path) -> list[Json]:
    return list(map(json.loads, load.read_bytes().splitlines()))


def _joined(benchmark: Benchmark, rows: list[Json]) -> Joined:
    prompts, outputs, times_ms = (
        np.array([row[key] for row in rows]) for key in ("input_length", "output_length", "timestamp")
    )
    return join(benchmark.sent, prompts, outputs, times_ms / 1e3)


def _what_it_did(status: int, text: str) -> str:
    """For the ledger, which holds no address or path."""
    known = (words for words, pattern in _FAILURES.items() if not status and re.search(pattern, text, re.I))
    said = re.sub(r"\S*/\S*", "…", printable(" ".join(text.split())))
    return next(known, f"answered {status or ''} {said:.200}".replace("  ", " ").rstrip(". "))


@contextmanager
def _running(
    lines: str, environment: Mapping[str, str] | None = None, output: Path | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    import psutil

    with output.open("ab") if output else nullcontext() as log:
        process = subprocess.Popen(
            ["bash", "-c", _GUARDED % lines],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            process_group=0,
        )
    with process:
        try:
            yield process
        finally:
            # The next job must find the server's port and GPUs free.
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                started = (
                    psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
                )
                os.killpg(process.pid, signal.SIGTERM)
                _await_end(started)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _await_end(processes: list[Any]) -> None:
    import psutil

    deadline_s = time.monotonic() + _STOP_WITHIN_S
    for one in processes:
        with suppress(psutil.NoSuchProcess):
            while one.is_running() and one.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline_s:
                time.sleep(0.05)


def _await_server(server: Connection, starting: "subprocess.Popen[bytes] | None") -> str:
    """The name of the served model, once the server has answered a request."""
    deadline_s = time.monotonic() + server.start_timeout_s
    while (answer := server.ask("/v1/models"))[0] in (0, 502, 503) and starting:
        if starting.poll():
            raise CachecliffError(
                f"the `start` lines ended with status {starting.returncode}. The log has their output"
            )
        if time.monotonic() > deadline_s:
            raise CachecliffError(
                f"the server was not ready in {server.start_timeout_s:g} s. Raise `start_timeout`"
            )
        time.sleep(0.25)
    names = []
    with suppress(ValueError, TypeError, KeyError):
        names = [str(one["id"]) for one in json.loads(answer[1])["data"]]
    if answer[0] in (200, 404):
        if not server.served_model and len(names) != 1:
            raise CachecliffError(
                f"the server lists {len(names)} models. Check `endpoint`, and set `served_model`"
            )
        model = server.served_model or names[0]
        # The first request also pays for what a server sets up lazily.
        answer = server.ask("/v1/completions", {"model": model, "prompt": "Hello", "max_tokens": 4})
        if answer[0] == 200:
            return model
    way_out = (
        "Check `key_variable`" if answer[0] in (401, 403) else "Check `endpoint`, and that the server is up"
    )
    raise CachecliffError(f"the server {_what_it_did(*answer)}. {way_out}")


def _offline_tokenizer(tokenizer: Path, folder: Path) -> dict[str, str]:
    """aiperf 0.13 opens a tokenizer only from the hub's cache, so a local folder is laid out as one."""
    kept, revision = folder / "hub" / "models--local--tokenizer", "0" * 40
    write_whole(kept / "refs" / "main", revision.encode())
    (kept / "snapshots").mkdir()
    (kept / "snapshots" / revision).symlink_to(tokenizer.absolute())
    return {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}


def _replay(server: Connection, model: str, folder: Path, rows: list[Json]) -> str:
    """aiperf's export. The key reaches aiperf through the environment, since others can read a command line."""
    tokenizer, log = server.tokenizer or model, folder / "aiperf.log"
    environment = {"AIPERF_DATASET_MMAP_CACHE_ENABLED": "false", _KEY: server.key}
    environment |= {f"AIPERF_SERVICE_{name}_TIMEOUT": "300" for name in ("REGISTRATION", "START")}
    if Path(tokenizer).is_dir():
        tokenizer, environment = "local/tokenizer", environment | _offline_tokenizer(Path(tokenizer), folder)
    settings = {"dataset": {"type": "file", "path": LOAD}, "phases": {"type": "fixed_schedule"}}
    settings["endpoint"] = {"api_key": f"${{{_KEY}}}"} if server.key else {}
    write_whole(folder / "aiperf.yaml", json_bytes({"benchmark": settings}))
    command = ["aiperf", "profile", "--config", "aiperf.yaml", f"--model={model}", f"--url={server.url}"]
    command += [f"--tokenizer={tokenizer}", *aiperf.replay_arguments(LOAD, rows[0].get("block_size"))]
    command += [f"--random-seed={secrets.randbelow(2**31)}", "--ui-type=none", "--artifact-dir=aiperf"]
    command += [f"--request-timeout-seconds={server.request_timeout_s:g}"]
    limit_s = rows[-1]["timestamp"] / 1e3 + server.request_timeout_s + _CLIENT_START_S
    with _running(
        f"cd {shlex.quote(str(folder))}\n{shlex.join(command)}", os.environ | environment, log
    ) as client:
        try:
            status = client.wait(limit_s)
        except subprocess.TimeoutExpired:
            raise CachecliffError(f"aiperf had not finished after {limit_s:,.0f} s") from None
    export = folder / "aiperf" / aiperf.RECORDS
    if text := export.read_text(errors="replace") if export.exists() else "":
        return server.without_key(text)
    said = server.without_key(log.read_text(errors="replace"))
    print(said[-4000:], file=sys.stderr)
    if "Failed to load tokenizer" in said or "Tokenizer" in said[-2000:]:
        raise CachecliffError(
            "aiperf could not load the model's tokenizer. Set `tokenizer` to its hub name or folder"
        )
    raise CachecliffError(
        f"aiperf ended with status {status} and recorded no request. The log has its last words"
    )


def _require_answers(benchmark: Benchmark, requests: int) -> None:
    lost = requests - int(benchmark.sent.counted.sum())
    if lost > Tolerances().failures * requests:
        error = benchmark.sent.usual_error
        answer = (int(error[:3]), error[4:]) if re.match(r"[45]\d\d ", error) else (0, error)
        why = f"The server {_what_it_did(*answer)}" if benchmark.failures else "aiperf stopped early"
        raise CachecliffError(f"{lost:,} of {requests:,} requests failed. {why}")


def _measure(folder: Path, seal: Path | None, seal_sha256: str | None) -> None:
    protocol, rows = read_json(folder / PROTOCOL), load_rows(folder / LOAD)
    if seal and (sha256_file(seal) != seal_sha256 or read_json(seal)["protocol"] != protocol):
        raise CachecliffError("its seal is not the one that the ledger names")
    if sha256_file(folder / LOAD) != protocol["load"]:
        raise CachecliffError("its load is not the one that its protocol names")
    server = decode(Connection, read_as(Job, folder / JOB).instrument, JOB)
    if server.start and server.ask("/v1/models")[0]:
        raise CachecliffError("another server already answers at `endpoint`. Stop it, or leave out `start`")
    with _running("\n".join(server.start)) if server.start else nullcontext() as starting:
        model = _await_server(server, starting)
        before = server.ask("/metrics")[1]
        export = _replay(server, model, folder, rows)
        after = server.ask("/metrics")[1]
    write_whole(folder / EXPORT, export.encode())
    benchmark, scraped = read_export(export), None
    _require_answers(benchmark, len(rows))
    with suppress(InputError):
        scraped = prometheus.between(before, after)
    summary = folder / "aiperf" / aiperf.SUMMARY
    version = str(at(read_json(summary), "aiperf_version")) if summary.exists() else "unknown"
    doubts = doubts_of(benchmark, _joined(benchmark, rows), scraped, Tolerances(), sealed=True)
    digest = sha256_file(seal) if seal else None
    found = ServerMeasurement(
        "measured",
        digest,
        protocol,
        ", ".join(doubts) or None,
        sha256_bytes(export.encode()),
        version,
        scraped,
    )
    write_whole(folder / MEASUREMENT, json_bytes(encode(found)))


def _read(path: Path) -> Taken:
    found = decode_input(ServerMeasurement, read_json(path), path)
    if not (export := path.with_name(EXPORT)).exists() or sha256_file(export) != found.export:
        raise InputError(f"{EXPORT} is not the file that the measurement names.")
    return Taken(found.protocol, found.seal, found.evidence, (export,))


def _require_ready(job: Job, protocol: Json, in_job_environment: bool) -> None:
    # Set-up lines may bring aiperf and the key into reach, so then only the job can tell.
    if job.setup:
        return
    if in_job_environment and not shutil.which("aiperf"):
        raise InputError(
            "aiperf is not on PATH. Install it apart from cachecliff: pipx install aiperf==0.13.0"
        )
    decode(Connection, job.instrument, "the server's settings").without_key("")


SERVER = Instrument("server test", lambda _: "server", _require_ready, _measure, _read)
