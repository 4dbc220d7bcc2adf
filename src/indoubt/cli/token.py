"""`indoubt token`."""

import sys
from argparse import Namespace
from contextlib import closing

from indoubt.cli.parser import typed_job
from indoubt.cli.serve import server_database
from indoubt.common.inputs import InputError
from indoubt.common.text import one_line, print_json, print_table
from indoubt.common.times import format_time
from indoubt.ledger.backend import open_backend
from indoubt.server import tokens
from indoubt.store.base import StoreError
from indoubt.watch.config import find_config


def token(args: Namespace) -> int:
    location = server_database(args, find_config(args.config).receipts)
    try:
        with closing(open_backend(location, create=args.action == "create")) as backend:
            if args.action == "create":
                # The ledger takes a job's name as it is, and `watch` in one spelling.
                jobs = list(dict.fromkeys([*args.job, *map(typed_job, args.job)]))
                secret, made = tokens.create_token(backend, args.subject, args.role, jobs, args.queue)
                print_json(_fields(made) | {"token": secret}) if args.json else print(secret)
                print(f"Token {made.id}, in {backend.store.name}. It cannot be shown again.", file=sys.stderr)
            elif args.action == "revoke":
                revoked = tokens.revoke_token(backend, args.id)
                print_json(_fields(revoked)) if args.json else print(one_line(f"Revoked {revoked.subject}'s token."))
            else:
                _list(tokens.list_tokens(backend.store), args)
    except (StoreError, LookupError, ValueError) as error:
        raise InputError(str(error)) from None
    return 0


def _list(found: list[tokens.Token], args: Namespace) -> None:
    if args.json:
        print_json([_fields(each) for each in found])
        return
    rows = (
        (
            each.id,
            each.subject,
            each.role,
            ",".join(each.jobs) or "-",
            ",".join(each.queues) or "-",
            "revoked" if each.revoked else format_time(each.created),
        )
        for each in found
    )
    print_table(("ID", "SUBJECT", "ROLE", "JOBS", "QUEUES", "SINCE"), rows)


def _fields(made: tokens.Token) -> dict[str, object]:
    return {name: getattr(made, name) for name in ("id", "subject", "role", "jobs", "queues", "created", "revoked")}
