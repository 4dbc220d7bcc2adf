"""A webhook receiver that comments once for each delivery id."""

import json
import os
import sqlite3
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen


def call(method, path, body=None, key=None, base="API_URL", token=None):
    headers = {"Content-Type": "application/json"}
    headers |= {"Idempotency-Key": key} if key else {}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(os.environ[base] + path, data, headers, method=method), timeout=10) as reply:
        return json.loads(reply.read() or "{}")


def handle(delivery, issue):
    db = sqlite3.connect("hooks.db", isolation_level=None, timeout=10)
    if row := db.execute("SELECT outcome FROM deliveries WHERE id = ?", (delivery,)).fetchone():
        return row[0]
    try:
        db.execute("INSERT INTO deliveries VALUES (?, 'unknown')", (delivery,))
    except sqlite3.IntegrityError as error:
        print(f"another request has this delivery: {error}", file=sys.stderr)
        return "unknown"
    try:
        call("POST", "/comments", {"issue": issue, "text": "Linked to a pull request."})
    except OSError:
        return "unknown"
    db.execute("UPDATE deliveries SET outcome = 'committed' WHERE id = ?", (delivery,))
    return "committed"


sqlite3.connect("hooks.db").execute("CREATE TABLE IF NOT EXISTS deliveries (id TEXT PRIMARY KEY, outcome TEXT)")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.dumps(
            {"status": handle(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))}
        ).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("LISTEN_PORT", 18731))), Handler).serve_forever()
