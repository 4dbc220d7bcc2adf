"""Pings and effects per second with 64 clients, beside an empty endpoint of the same server."""

import asyncio
import itertools
import json
from contextlib import closing

import httptools
import uvloop
from measure import databases, peak_megabytes, rates

from indoubt import Ledger

from servers import ServerProcess  # isort: skip

CLIENTS = 64

numbers = itertools.count()


class Caller(asyncio.Protocol):
    """As light as can be, since it shares the machine with the server."""

    def __init__(self, requests, done):
        self.requests, self.done, self.parser = requests, done, httptools.HttpResponseParser(self)

    def connection_made(self, transport):
        self.transport = transport
        transport.write(next(self.requests))

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_message_complete(self):
        if self.parser.get_status_code() != 200:
            self.done.set_exception(RuntimeError(self.parser.get_status_code()))
        elif request := next(self.requests, None):
            self.transport.write(request)
        else:
            self.transport.close()
            self.done.set_result(None)


def load(port, requests_of):
    async def call(client, count):
        loop = asyncio.get_running_loop()
        requests, done = itertools.chain.from_iterable(requests_of(client) for _ in range(count)), loop.create_future()
        await loop.create_connection(lambda: Caller(requests, done), "127.0.0.1", port)
        await done

    async def run(count):
        await asyncio.gather(*(call(client, count // CLIENTS) for client in range(CLIENTS)))

    return lambda count: uvloop.run(run(count))


def get(path):
    return [f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode()]


def effect(token):
    attempt = {"key": f"refund:{next(numbers)}", "token": "t"}
    for step, more in (("start", {"payload": {"amount": 40}}), ("finish", {"attempt": 1, "outcome": "COMMITTED"})):
        body = json.dumps(attempt | more)
        head = f"POST /v1/effects/{step} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\n"
        yield f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def python_clients(ledger):
    async def act(key):
        return key

    plain, awaited = ledger.effect(key="{key}")(lambda key: key), ledger.effect(key="{key}")(act)

    async def task(count):
        for _ in range(count):
            await awaited(next(numbers))

    async def tasks(count):
        await asyncio.gather(*(task(count // CLIENTS) for _ in range(CLIENTS)))

    return {
        "Ledger(url), one caller": (lambda count: [plain(next(numbers)) for _ in range(count)], 320),
        f"Ledger(url), {CLIENTS} tasks": (lambda count: asyncio.run(tasks(count)), 1280),
    }


def compare(kind, location):
    with closing(ServerProcess(location, "--max-pings", 10**6)) as server:
        token, pings, port = server.token("worker", "*"), server.token("ping", "*"), server.port
        contenders = {
            "empty endpoint": (load(port, lambda _: get("/health")), 19200),
            "pings, a job for each client": (load(port, lambda client: get(f"/ping/{pings}/job{client}")), 6400),
            "pings, all to one job": (load(port, lambda _: get(f"/ping/{pings}/shared")), 6400),
            "effects, two requests each": (load(port, lambda _: effect(token)), 1920),
            **python_clients(Ledger(server.url, token=token)),
        }
        measured = rates(contenders, 5)
        print(f"The server on {kind}, with a peak of {peak_megabytes(server.process.pid):.0f} MB")
    for name, rate in measured.items():
        print(f"  {name:30} {rate:7,.0f}/s {rate / measured['empty endpoint']:6.2f} x empty")


def main():
    with databases() as kinds:
        for kind, new_database in kinds.items():
            compare(kind, new_database())


if __name__ == "__main__":
    main()
