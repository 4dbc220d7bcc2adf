"""Refunds an order, under a key that is the same in every process."""

import json
import os
from pathlib import Path
from urllib.request import Request, urlopen

RECEIPT = Path("receipt.json")


def refund(order: str, amount: int) -> None:
    body = json.dumps({"order": order, "amount": amount}).encode()
    request = Request(os.environ["SHOP_URL"] + "/refunds", body, {"Idempotency-Key": f"refund-{order}"})
    for _ in range(3):
        try:
            with urlopen(request, timeout=30) as reply:
                RECEIPT.write_bytes(reply.read())
                return
        except OSError:
            continue


if __name__ == "__main__":
    if not RECEIPT.exists():
        refund("A-17", 40)
    print(json.dumps({"status": "committed" if RECEIPT.exists() else "unknown"}))
