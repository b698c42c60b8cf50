"""A server test's config for llama.cpp on loopback, and a server that misbehaves."""

import json
import shlex
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "a-key-that-must-not-leak"
BLOCK, CONVERSATIONS, TURNS = 64, 3, 3


def write_log(path):
    """Two stretches of conversations that share nothing, and whose every turn adds three blocks."""
    rows = [
        {
            "timestamp": 60_000 * stretch + 2000 * turn + 100 * one,
            "session_id": f"{stretch}-{one}",
            "input_length": BLOCK * blocks,
            "output_length": 6 + one + stretch,
            "hash_ids": [1000 * (CONVERSATIONS * stretch + one) + block for block in range(blocks)],
        }
        for stretch in range(2)
        for turn in range(TURNS)
        for one in range(CONVERSATIONS)
        for blocks in [4 + one + 3 * turn]
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


def is_listening(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0


def on_llama(tiny, log, port):
    server = f"llama-server -m {shlex.quote(str(tiny / 'tiny.gguf'))} --host 127.0.0.1 --port {port}"
    return {
        "logs": [str(log)],
        "with": {"model": "llama-3.1-8b", "gpu": "h100"},
        "held_out": {"start": "30s"},
        "endpoint": f"http://127.0.0.1:{port}/v1",
        "tokenizer": str(tiny / "tokenizer"),
        "key_variable": "LLAMA_API_KEY",
        "start": [f"{server} -c 16384 -np 4 -t 1 --metrics --offline &"],
        "job": {"gpus": 0},
    }


class _Faulty(BaseHTTPRequestHandler):
    """Lists one model. After the server's `good` first completions, it treats each as its `fault` says."""

    protocol_version = "HTTP/1.1"

    def reply(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        self.reply(200, '{"data": [{"id": "tiny"}]}')

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.good -= 1
        if self.server.good >= 0:
            self.reply(200, "{}")
        elif self.server.fault == "denies":
            self.reply(401, f"bad key {self.headers['Authorization']} for /v1/completions")
        elif self.server.fault == "stalls":
            self.server.closing.wait()
        self.close_connection = True

    def log_message(self, *_):
        pass


@contextmanager
def faulty(fault, good=0):
    """Yields its port. One that `drops` closes each connection without a word."""
    if fault == "refuses":
        yield free_port()
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), _Faulty) as server:
        server.fault, server.good, server.closing = fault, good, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.closing.set()
            server.shutdown()
