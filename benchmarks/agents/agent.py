"""A safe agent of any size. Its contract's variables give the shape of its job."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

ORDERS, READS, TRIES, THREADS, NOTE_BYTES = (
    int(os.environ.get(name, default))
    for name, default in (("ORDERS", 1), ("READS", 0), ("TRIES", 1), ("THREADS", 0), ("NOTE_BYTES", 0))
)


def call(method, path, body=None, key=None):
    for tries_left in reversed(range(TRIES)):
        connection = HTTPConnection(urlsplit(os.environ["SHOP_URL"]).netloc, timeout=20)
        try:
            headers = {"Content-Type": "application/json", "Idempotency-Key": key} if key else {}
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            if reply.status >= 400:
                raise ConnectionError(reply.status)
            return json.load(reply)
        except OSError:
            if not tries_left:
                raise
            time.sleep(1)
        finally:
            connection.close()
    return None


def refund(number):
    order = f"A-{number}"
    for what in ("orders", "customers", "policies")[:READS]:
        call("GET", f"/{what}/{order}")
    return call("POST", "/refunds", {"order": order, "amount": 40, "note": "x" * NOTE_BYTES}, key=order)["id"]


refunds = list((ThreadPoolExecutor(THREADS).map if THREADS else map)(refund, range(ORDERS)))
print(json.dumps({"status": "committed", "effects": refunds}))
