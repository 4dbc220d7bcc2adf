"""Every command and its options."""

import argparse
import os
from collections.abc import Callable

from indoubt import __version__
lazy from indoubt.watch.receipts import job_name

_DEFAULT_DATABASE = "(default: $INDOUBT_DB, or effects.db)"
_ANY_DATABASE = f"a SQLite file, a postgresql:// URL, or a server's URL with $INDOUBT_TOKEN {_DEFAULT_DATABASE}"
_CONFIG = "the jobs and their schedules (default: watch.toml, if there is one)"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="indoubt", description="Crash-test agents that act on the world.")
    parser.add_argument("--version", action="version", version=f"indoubt {__version__}")
    parser.set_defaults(handler=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        return command

    check = add("check", "check:check", "find a crash or lost reply that makes an agent act twice or lie")
    check.epilog = "Exit codes: 0 no violation, 1 violation, 2 bad usage or contract, 3 inconclusive."
    check.add_argument("path", nargs="?", metavar="PATH", help="a contract or its folder (default: this folder)")
    check.add_argument(
        "--service",
        action="append",
        default=[],
        metavar="VARIABLE",
        help="check the command after -- without a contract; VARIABLE receives a stand-in's URL",
    )
    check.add_argument(
        "--key-header", metavar="NAME", help="with --service: the idempotency header that it honours, or false"
    )
    check.add_argument("--depth", type=at_least(0), default=2, metavar="N", help="most faults in a run (default: 2)")
    check.add_argument(
        "--max-runs", type=at_least(2), metavar="N", help="most runs (default: all of depth 1, and 2000 deeper)"
    )
    check.add_argument("--faults", metavar="KINDS", help="explore only these kinds of fault, such as crash,overlap")
    check.add_argument("--jobs", type=at_least(1), metavar="N", help="runs at once (default: enough for all cores)")
    check.add_argument("--random", type=at_least(0), default=0, metavar="N", help="then N deeper random schedules")
    check.add_argument("--seed", default="default", help="for --random")
    check.add_argument("--schedule", metavar="FILE", help="run this schedule instead of exploring")
    check.add_argument(
        "--prune",
        choices=["sound", "likely", "none"],
        default="sound",
        help="skip schedules that cannot differ from another (the default), also those unlikely to, or none",
    )
    check.add_argument("--cluster", metavar="ADDRESS", help="run the schedules on this Dask scheduler's workers")
    check.add_argument("--shard", metavar="I/N", help="run part I of N, from 1; `indoubt merge` joins the parts")
    check.add_argument("--fresh", action="store_true", help="do not resume an interrupted check")

    merge = add("merge", "check:merge", "join the shards of a check into one report")
    merge.add_argument("places", nargs="+", metavar="PATH", help="shard files, or folders that hold them")

    replay = add("replay", "check:replay", "run one saved schedule, and show its timeline")
    replay.add_argument("schedule", metavar="SCHEDULE_FILE")
    replay.add_argument("path", nargs="?", metavar="PATH", help="a contract (default: the one it was found with)")

    grade = add("grade", "check:grade_history", "judge a stored history again, running nothing")
    grade.add_argument("history", metavar="HISTORY_FILE")

    init = add(
        "init",
        "init:init",
        "watch the command after -- under the guard, and write a contract for it; join steps with --then",
    )
    init.add_argument(
        "--service", action="append", default=[], metavar="VARIABLE", help="one that holds a service's URL"
    )
    init.add_argument("--trigger", metavar="REQUEST", help="for a server: 'POST http://127.0.0.1:8000/path'")
    init.add_argument("--enqueue", metavar="COMMAND", help="for a queue's worker: what puts one job on the queue")
    init.add_argument("--seed", metavar="COMMAND", help="what fills the agent's databases, once")
    init.add_argument("--trigger-json", metavar="JSON", help="the trigger's body")
    init.add_argument(
        "--record", metavar="URL", help="take the script from this real model endpoint, which may cost money"
    )
    init.add_argument(
        "--max-calls", type=at_least(1), default=10, metavar="N", help="the cap on --record (default: 10)"
    )
    init.add_argument(
        "--output", default="indoubt.toml", metavar="FILE", help="it must not exist (default: indoubt.toml)"
    )
    init.add_argument("--unguarded", action="store_true", help="run even where nothing can hold the agent")

    study = add("study", "study:study", "reproduce the published recovery study")
    study.add_argument("--db", metavar="URL", help="a postgresql:// database to make schemas in (default: SQLite)")
    study.add_argument("--cold", action="store_true", help="no shortcuts: new interpreters, in real time")
    study.add_argument("--json", action="store_true", help="print one JSON object and nothing else")

    verify = add("verify", "study:verify", "run a study or a check again, and compare it with its receipt")
    verify.add_argument("receipt", metavar="RECEIPT")
    verify.add_argument("--db", metavar="URL", help="for a study on PostgreSQL")

    demo = add("demo", "demo:demo", "watch a bundled agent refund twice, then see its fix pass")

    add("explain", "reference:explain", "say what a finding's code means, and its fix").add_argument("code", nargs="?")
    add("schema", "reference:schema", "print the contract's JSON Schema")
    completion = add("completion", "reference:completion", "print a shell's completion script")
    completion.add_argument("shell", choices=["bash", "zsh"])

    _add_ledger_commands(commands.add_parser("ledger", help="inspect and settle a ledger's effects and grants"))
    _add_watch_commands(commands.add_parser("watch", help="make a silent scheduled job a visible fact"))

    serve = add("serve", "serve:serve", "serve the ledger, pings, a status page, metrics and alerts")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=at_least(0), default=8470, help="0 picks a free one (default: 8470)")
    serve.add_argument("--tls-cert", metavar="FILE", help="a PEM certificate chain")
    serve.add_argument("--tls-key", metavar="FILE", help="its key, unless that is in the same file")
    serve.add_argument("--behind-proxy", action="store_true", help="allow plain HTTP off loopback")
    serve.add_argument("--interval", default="10s", metavar="DURATION", help="between audits (default: 10s)")
    serve.add_argument(
        "--max-pings", type=at_least(1), default=1000, metavar="N", help="a second, for each token (default: 1000)"
    )
    _add_server_places(serve)
    _add_token_commands(commands.add_parser("token", help="make and revoke the server's tokens"))

    for command in (check, replay, init):
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show each run's events and the agent's output as they happen"
        )
    for command in (check, replay):
        command.add_argument("--cold", action="store_true", help="no shortcuts: new interpreters, in real time")
        command.add_argument("--unguarded", action="store_true", help="run even where nothing can hold the agent")
        command.add_argument("--keep-payloads", action="store_true", help="store whole payloads in histories")
    for command in (check, merge, replay, grade):
        command.add_argument(
            "--require",
            choices=["recovered"],
            help="also fail on a contained failure: a safe run that left the job undone",
        )
        command.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    for command in (check, merge, replay, demo, study):
        command.add_argument("--out", default=".indoubt", metavar="DIR", help="where results go (default: .indoubt)")
    return parser


def _add_ledger_commands(ledger: argparse.ArgumentParser) -> None:
    commands = ledger.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, summary: str, *, has_job: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler="ledger:run", action=name)
        command.add_argument("--db", metavar="LOCATION", help=_ANY_DATABASE)
        command.add_argument("--json", action="store_true", help="print JSON")
        if has_job:
            command.add_argument("--job")
        return command

    listing = add("list", "list effects")
    listing.add_argument("--state", choices=["in_doubt", "running", "committed", "not_applied"])
    listing.add_argument("--grants", action="store_true", help="list grants instead")
    listing.add_argument("--dead", action="store_true", help="list the messages that have used up their deliveries")

    add("show", "show one effect, and every decision about it").add_argument("key")

    resolve = add("resolve", "say what became of an effect in doubt")
    resolve.add_argument("key")
    outcome = resolve.add_mutually_exclusive_group(required=True)
    outcome.add_argument("--committed", action="store_true", help="it happened")
    outcome.add_argument("--not-applied", action="store_true", help="it did not and never will, so it may run again")
    resolve.add_argument("--result", metavar="JSON", help="what later calls return (default: null)")
    resolve.add_argument("--note")

    grant = add("grant", "give a subject permission")
    grant.add_argument("subject")
    grant.add_argument("--action", action="append", dest="actions", help="a name, a prefix and *, or read; repeatable")
    grant.add_argument("--resource", action="append", dest="resources", help="a name, or a prefix and * (default: *)")
    grant.add_argument("--expires", metavar="WHEN", help="a duration such as 2h, or an ISO 8601 time with its zone")
    grant.add_argument("--delegations", type=at_least(0), default=0, metavar="N", help="how far it may be passed on")
    grant.add_argument("--parent", metavar="GRANT", help="delegate from this grant")
    grant.add_argument("--issuer")
    grant.add_argument("--id")

    revoke = add("revoke", "revoke a grant, or with --job every write of a job")
    revoke.add_argument("grant", nargs="?")
    revoke.add_argument("--note")

    add("redeliver", "put a dead letter back in its queue", has_job=False).add_argument("id", metavar="MESSAGE")

    backup = add("backup", "copy the ledger, whole, while it is in use", has_job=False)
    backup.add_argument("destination", help="a new SQLite file, or the URL of a PostgreSQL database with no ledger")

    add("audit", "rebuild the state from the log, and compare it with the tables", has_job=False)

    prune = add("prune", "drop the payloads and results of old effects, whose keys stay used", has_job=False)
    prune.add_argument("--older-than", required=True, metavar="DURATION", help="such as 90d")


def _add_watch_commands(watch: argparse.ArgumentParser) -> None:
    commands = watch.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        return command

    run = add("run", "watch_run:run", "run the command after --, pass on its output and exit code, and write a receipt")
    run.add_argument("job", type=typed_job)
    run.add_argument("misplaced", nargs="*", help=argparse.SUPPRESS)
    run.add_argument("--every", metavar="DURATION", help="when the next run is due, for a job with no schedule")
    run.add_argument("--valid-for", metavar="DURATION", help="how long the result stays good")
    run.add_argument("--generation", help="default: $INDOUBT_GENERATION, or what the config's source says at the start")
    run.add_argument("--no-work-exit", type=int, metavar="CODE", help="the exit code that means NO_WORK")
    run.add_argument(
        "--produces",
        action="append",
        default=[],
        metavar="PATH",
        help="a file, folder or pattern that must be written, and not be empty",
    )
    run.add_argument("--no-output", action="store_true", help="keep a failed command's last output out of its receipt")

    audit = add("audit", "watch:audit", "say what state each expected job is in")
    audit.epilog = "Exit codes: 0 every job is OK or not due, 1 otherwise, 2 bad usage."
    audit.add_argument("receipts", nargs="?", metavar="RECEIPTS", help="a JSON Lines file (default: the database)")
    audit.add_argument(
        "--expect", action="append", default=[], metavar="A,B,C", help="these jobs, and those of a --config"
    )
    audit.add_argument("--clock", metavar="CLOCK", help="system, database, or a URL whose Date header is believed")
    audit.add_argument("--doubt-limit", metavar="DURATION", help="how long an effect may be in doubt (default: 15m)")
    audit.add_argument("--quick", action="store_true", help="in a database, rely on the last full check of the seals")
    audit.add_argument("--markers", metavar="DIR", help="keep a file for each job, named for its state and next due")
    audit.add_argument("--ping", metavar="URL", help="tell a second host that this audit ran")

    history = add("history", "watch:history", "show a job's schedules, misses and receipts")
    history.add_argument("job", type=typed_job)
    history.add_argument("--last", type=at_least(0), default=20, metavar="N", help="receipts (default: 20)")

    schedule = add("schedule", "watch:schedule", "record the config's schedules; new jobs are due from now on")

    acknowledge = add("ack", "watch:acknowledge", "accept a job's missed dues, failures and hung runs so far")
    acknowledge.add_argument("job", type=typed_job)
    acknowledge.add_argument("--broken-seals", action="store_true", help="accept those too")
    acknowledge.add_argument("--note")

    crontab = add(
        "import", "watch_import:import_crontab", "write a config for a crontab, and print it with each job watched"
    )
    crontab.add_argument("crontab", nargs="?", default="-", metavar="CRONTAB", help="default: standard input")
    crontab.add_argument("--system", action="store_true", help="each line names a user, as in /etc/crontab")
    crontab.add_argument("--timezone", help="cron's (default: this machine's)")
    crontab.add_argument("--receipts", default="receipts.jsonl", metavar="LOCATION", help="default: receipts.jsonl")
    crontab.add_argument(
        "--output", default="watch.toml", metavar="FILE", help="new jobs are added to it (default: watch.toml)"
    )

    for command in (run, history, schedule, acknowledge):
        command.add_argument("--receipts", metavar="FILE", help="a JSON Lines file (default: the database)")
    for command in (run, audit, history, schedule, acknowledge):
        command.add_argument("--db", metavar="LOCATION", help=_ANY_DATABASE)
        command.add_argument("--config", metavar="FILE", help=_CONFIG)
    for command in (audit, history, schedule, acknowledge):
        command.add_argument("--now", metavar="TIME", help="act as if it were this time: Unix seconds or ISO 8601")
    for command in (audit, history):
        command.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def _add_token_commands(token: argparse.ArgumentParser) -> None:
    commands = token.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler="token:token", action=name)
        command.add_argument("--json", action="store_true", help="print JSON")
        _add_server_places(command)
        return command

    create = add("create", "make a token, and print it once")
    create.add_argument("subject", help="who it acts as")
    create.add_argument("--role", required=True, choices=["ping", "worker", "scheduler", "reader", "admin"])
    create.add_argument("--job", action="append", default=[], help="a name, or a prefix and *; repeatable")
    create.add_argument("--queue", action="append", default=[], help="one that a worker may consume; repeatable")
    add("list", "list tokens")
    add("revoke", "revoke a token at once, on every server").add_argument("id")


def _add_server_places(command: argparse.ArgumentParser) -> None:
    command.add_argument("--db", metavar="LOCATION", help=f"a SQLite file or postgresql:// URL {_DEFAULT_DATABASE}")
    command.add_argument("--config", metavar="FILE", help=_CONFIG)


def typed_job(word: str) -> str:
    """A job's name as every command takes it, whatever the locale or the keyboard."""
    return job_name(os.fsencode(word).decode(errors="replace").strip())


def at_least(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, got {text!r}")
        return int(text)

    return convert
