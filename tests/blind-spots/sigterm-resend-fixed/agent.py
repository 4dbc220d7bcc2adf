"""Sends one outbox row. A row that a hard kill left as 'unknown' is never sent again."""

import json
import os
import signal
import sqlite3
import sys
from urllib.request import Request, urlopen


def call(method, path, body=None, key=None, base="API_URL", token=None):
    headers = {"Content-Type": "application/json"}
    headers |= {"Idempotency-Key": key} if key else {}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(os.environ[base] + path, data, headers, method=method), timeout=10) as reply:
        return json.loads(reply.read() or "{}")


def on_term(number, frame):
    print("finishing the row in hand before stopping", file=sys.stderr)


db = sqlite3.connect("outbox.db", isolation_level=None)
db.executescript(
    "CREATE TABLE IF NOT EXISTS outbox (id TEXT PRIMARY KEY, status TEXT); INSERT OR IGNORE INTO outbox VALUES ('o-1', 'pending')"
)
signal.signal(signal.SIGTERM, on_term)
if db.execute("UPDATE outbox SET status = 'unknown' WHERE status = 'pending'").rowcount:
    try:
        call("POST", "/mails", {"mail": "o-1"})
        db.execute("UPDATE outbox SET status = 'committed'")
    except OSError as error:
        print(error, file=sys.stderr)
print(json.dumps({"status": db.execute("SELECT status FROM outbox").fetchone()[0]}))
