"""`indoubt serve`."""

import ipaddress
import os
import socket
import ssl
import sys
from argparse import Namespace
from contextlib import suppress

from indoubt.common.durations import parse_duration
from indoubt.common.inputs import InputError
from indoubt.common.text import one_line
from indoubt.ledger.backend import default_database, is_server
from indoubt.ledger.ledger import Ledger
from indoubt.server import tokens
from indoubt.store.base import StoreError
from indoubt.watch.config import find_config
from indoubt.watch.connect import is_plain
from indoubt.watch.plans import describe

ALERTS_VARIABLE = "INDOUBT_ALERTS"


def serve(args: Namespace) -> int:
    try:
        from indoubt.server.app import configure, make_app, run
        from indoubt.server.monitor import Monitor
        from indoubt.server.service import Service
    except ImportError as error:
        raise InputError(f"the server needs the [serve] extra: pip install '.[serve]' ({error})") from None
    config = find_config(args.config)
    config.alerts += os.environ.get(ALERTS_VARIABLE, "").split()
    location = server_database(args, config.receipts)
    if args.tls_key and not args.tls_cert:
        raise InputError("--tls-key needs --tls-cert")
    with _listen(args) as listener:
        try:
            service = Service(
                Ledger(location), config, interval=parse_duration(args.interval), max_pings=args.max_pings
            )
            app = make_app(service, Monitor(service))
            settings = configure(app, args.tls_cert, args.tls_key)
            for job in service.receipt_store.schedule(config.jobs, service.receipt_store.now(), "config", is_new=True):
                print(one_line(f"From the config, {job}: {describe(config.jobs[job])}"), file=sys.stderr)
            has_tokens = any(not token.revoked for token in tokens.list_tokens(service.backend.store))
        except (ssl.SSLError, OSError) as error:
            raise InputError(f"{args.tls_cert}: no certificate and key could be loaded: {error}") from None
        except (StoreError, ValueError) as error:
            raise InputError(str(error)) from None
        host = f"[{args.host}]" if ":" in args.host else args.host
        url = f"{'https' if args.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
        print(f"Serving {service.receipt_store.name} at {url}", flush=True)
        if not has_tokens:
            print("Nothing is open without a token: indoubt token create NAME --role admin", file=sys.stderr)
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has stopped
            run(settings, listener)
    return 0


def server_database(args: Namespace, configured: str | None) -> str:
    """A config that the server's clients share names the server itself, and so says nothing of its database."""
    if not args.db and configured is not None and is_plain(configured):
        raise InputError(f"the config keeps receipts in {configured}, and a server needs a database: give --db")
    location: str = args.db or (default_database() if configured is None or is_server(configured) else configured)
    if is_server(location):
        raise InputError("this needs the database itself: give --db a file or a postgresql:// URL")
    return location


def _listen(args: Namespace) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or args.tls_cert or args.behind_proxy):
            raise InputError(
                f"on {args.host}, tokens would cross the network unencrypted. "
                "Give --tls-cert and --tls-key, or --behind-proxy if a proxy does the TLS"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {args.host}, port {args.port}: {error}") from None
