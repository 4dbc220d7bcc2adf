import asyncio
import json
import math
import socket
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import httpx2
import pytest
from pydantic import SecretStr

from indoubt import Conflict, HttpWriter, InDoubt, Ledger, NotApplied


@pytest.fixture
def shop():
    """Answers with `server.answers` in turn, then 201. None cuts the connection, and "hang" never answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.headers["Idempotency-Key"], body, time.monotonic()))
            status, retry_after = server.answers.pop(0) if server.answers else (201, None)
            if status == "hang":
                self.rfile.read(1)
            elif status is not None:
                self.send_response(status)
                self.send_header("Retry-After", retry_after or "0")
                self.end_headers()
                self.wfile.write(json.dumps(server.body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.seen, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.body = {"id": "r1"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr("indoubt.ledger.call._FIRST_PAUSE_SECONDS", 0.001)
    return Ledger(tmp_path / "db")


KEYED = {"key_header": "Idempotency-Key"}


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize(
    ("options", "statuses", "outcome", "sent"),
    [
        ({}, [429], dict, 2),
        ({}, [429] * 9, NotApplied, 3),
        ({}, [400], NotApplied, 1),
        ({}, [503], InDoubt, 1),
        ({"not_applied": [503]}, [503], dict, 2),
        ({}, [500], InDoubt, 1),
        ({}, [303], InDoubt, 1),
        ({}, [None], InDoubt, 1),
        (KEYED, [None, 503], dict, 3),
        (KEYED, [None, 409], dict, 3),
        (KEYED, [None, 422], InDoubt, 2),
        (KEYED, [500] * 9, InDoubt, 3),
    ],
)
def test_which_answers_are_retried(ledger, shop, library, options, statuses, outcome, sent):
    shop.answers = [(status, None) for status in statuses]
    with library.Client(base_url=shop.url) as client:
        try:
            result = HttpWriter(ledger, client, **options).post("/refunds", key="k", json={"order": "A"})
        except (NotApplied, InDoubt) as error:
            result = error
    assert isinstance(result, outcome)
    assert len(shop.seen) == ledger.find("k").attempts == sent
    assert len({key for key, _, _ in shop.seen}) == 1


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_honoured(ledger, shop, form):
    shop.answers = [(429, "1" if form == "seconds" else formatdate(time.time() + 3, usegmt=True))]
    HttpWriter(ledger, httpx.Client(base_url=shop.url)).post("/refunds", key="k", json={})
    assert shop.seen[1][2] - shop.seen[0][2] >= 1


def test_a_long_retry_after_is_left_to_the_caller(ledger, shop):
    shop.answers = [(429, "86400")]
    with pytest.raises(NotApplied) as caught:
        HttpWriter(ledger, httpx.Client(base_url=shop.url)).post("/refunds", key="k", json={})
    assert (caught.value.retry_after, caught.value.response.status_code) == (86400, 429)


def test_a_refused_connection_is_not_applied(ledger):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(NotApplied):
            HttpWriter(ledger, httpx.Client()).post(f"http://127.0.0.1:{closed.getsockname()[1]}/", key="k")


def test_another_requests_refused_connection_proves_nothing(ledger, shop):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hooks = {"response": [lambda _: httpx.post(f"http://127.0.0.1:{closed.getsockname()[1]}/")]}
        with pytest.raises(InDoubt):
            HttpWriter(ledger, httpx.Client(event_hooks=hooks)).post(shop.url, key="k", json={})
    assert len(shop.seen) == 1


@pytest.mark.parametrize("value", ["Bearer ", "Bearer abc\n"])
def test_a_header_that_cannot_be_sent_leaves_no_doubt(ledger, shop, value):
    writer = HttpWriter(ledger, httpx.Client(), **KEYED)
    with pytest.raises(ValueError, match="Authorization"):
        writer.post(shop.url, key="k", json={}, headers={"Authorization": value})
    assert writer.post(shop.url, key="k", json={}, headers={"idempotency-key": "mine"}) == {"id": "r1"}
    assert len(shop.seen[0][0]) == 40


def test_cancellation_leaves_doubt_and_the_next_call_sends_the_first_body(ledger, shop):
    shop.answers = [("hang", None)]

    async def main():
        async with httpx.AsyncClient(base_url=shop.url) as client:
            writer = HttpWriter(ledger, client, **KEYED, quote_key=True)

            def post(**body):
                return writer.post("/refunds", key="k", json=body, ignore=["why"], headers={"Authorization": "SECRET"})

            task = asyncio.create_task(post(order="A", why="first"))
            while not shop.seen:
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            assert (task.cancelled(), ledger.find("k").state) == (True, "in_doubt")
            assert await post(order="A", why="second") == await post(order="A", why="third") == {"id": "r1"}
            with pytest.raises(Conflict, match=r"body\.order"):
                await post(order="B")

    asyncio.run(main())
    assert [(key[0], body) for key, body, _ in shop.seen] == [('"', {"order": "A", "why": "first"})] * 2
    assert "SECRET" not in repr(ledger.find("k"))


@pytest.mark.parametrize(
    ("body", "options", "state"),
    [
        ({"ok": False, "error": "channel_not_found"}, {}, "not_applied"),
        ({"success": False}, {}, "not_applied"),
        ({"ok": False, "error": "fatal_error"}, {}, "in_doubt"),
        ({"data": None, "errors": [{"message": "no"}]}, {}, "in_doubt"),
        ({"ok": True, "error": "a warning"}, {}, "committed"),
        ({"id": "r1", "error": None, "errors": []}, {}, "committed"),
        ({"result": "no"}, {"applied": lambda response: response.json()["result"] == "yes"}, "not_applied"),
    ],
)
def test_a_200_can_tell_of_a_failure(ledger, shop, body, options, state):
    shop.body = body
    with suppress(NotApplied, InDoubt):
        HttpWriter(ledger, httpx.Client(), **options).post(shop.url, key="k", json={})
    assert (ledger.find("k").state, len(shop.seen)) == (state, 1)


@pytest.mark.parametrize("part", ["json", "data", "params"])
@pytest.mark.parametrize("value", [math.nan, math.inf, SecretStr("4242")])
def test_a_value_that_would_arrive_altered_is_not_sent(ledger, shop, part, value):
    with pytest.raises(TypeError):
        HttpWriter(ledger, httpx.Client()).post(shop.url, key="k", **{part: {"amount": value}})
    assert (shop.seen, ledger.find("k")) == ([], None)


@pytest.mark.parametrize(("statuses", "keys"), [([402], 2), ([429], 1), ([None, 402], 1)])
def test_the_services_key_changes_only_after_a_refusal_that_leaves_no_doubt(ledger, shop, statuses, keys):
    shop.answers, writer = [(status, None) for status in statuses], HttpWriter(ledger, httpx.Client(), **KEYED)
    with suppress(NotApplied, InDoubt):
        writer.post(shop.url, key="k", json={"card": "A"})
    assert writer.post(shop.url, key="k", json={"card": "A"}) == {"id": "r1"}
    assert len({key for key, _, _ in shop.seen}) == keys


def test_a_url_is_compared_and_not_stored(ledger, shop, tmp_path):
    writer, url = HttpWriter(ledger, httpx.Client()), shop.url.replace("//", "//me:HUNTER2@")
    for _ in range(2):
        writer.post(f"{url}/hook/HUNTER2?a=HUNTER2", key="k", json={"pin": "HUNTER2"}, exclude=["pin"])
    for other in (f"{url}/hook/other?a=HUNTER2", f"{url}/hook/HUNTER2?a=other"):
        with pytest.raises(Conflict):
            writer.post(other, key="k", json={})
    ledger.close()
    assert len(shop.seen) == 1
    assert b"HUNTER2" not in (tmp_path / "db").read_bytes()
