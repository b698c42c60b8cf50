"""Throw-away keys, and a timestamp authority on loopback that `openssl ts` answers for."""

import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

SETTINGS = """
[tsa]
default_tsa = local
[local]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
[req]
distinguished_name = empty
[empty]
[root]
basicConstraints = critical, CA:TRUE
[signer]
extendedKeyUsage = critical, timeStamping
"""


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "test", "-f", path], check=True)
    return SimpleNamespace(private=path, public=path.with_suffix(".pub"))


def openssl(folder, arguments):
    return subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True).stdout


def make_certificates(folder):
    """Good for one day, so the stored sample shows that a token outlives them."""
    folder.mkdir(exist_ok=True)
    (folder / "settings").write_text(SETTINGS)
    (folder / "serial").write_text("01\n")
    new = "req -x509 -config settings -days 1 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    openssl(folder, f"{new} -subj /CN=root -extensions root -keyout root.key -out root.pem")
    issuer = "-CA root.pem -CAkey root.key"
    openssl(folder, f"{new} {issuer} -subj /CN=signer -extensions signer -keyout signer.key -out signer.pem")
    return folder / "root.pem"


@contextmanager
def serving(folder):
    """Set `.canned` to bytes, or to an HTTP status, to answer with that in place of a token."""
    authority = SimpleNamespace(root=make_certificates(folder), canned=None, url=None, flags="")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            (folder / "query").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
            if isinstance(authority.canned, int):
                self.send_error(authority.canned)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                authority.canned
                or openssl(folder, f"ts -reply -config settings -queryfile query {authority.flags}")
            )

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        authority.url = f"http://127.0.0.1:{server.server_port}/"
        try:
            yield authority
        finally:
            server.shutdown()
