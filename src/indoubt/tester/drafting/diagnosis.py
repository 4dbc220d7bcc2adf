"""Why one of `init`'s runs fell short, in words that say what to do about it."""

import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

from indoubt.history.events import Blocked, DatabaseCall, ModelReply, Outbound, RunEnd, Unserved, WorkerExit
from indoubt.tester.drafting.discovery import Discoverer
from indoubt.tester.drafting.dummies import variables_asked_for
from indoubt.tester.drafting.effect_tables import writes_by_place
from indoubt.tester.drafting.learning import Discovery
from indoubt.tester.drafting.variables import Project, is_secret_name
from indoubt.tester.explorer.saved_state import describe_outside_reads
from indoubt.tester.runner.blocked_hosts import describe_absent_server, server_on_port
from indoubt.tester.sandbox.attempts import Listening, PrivateWrite, UnansweredPort

_MISSING_MODULE = re.compile(r"No module named '?([\w.]+)|Cannot find (?:module|package) '([^'/][^']*|@[^']+)'")
_MISSING_FILE = re.compile(
    r"can't open file '([^']+)'|No such file or directory: '([^']+)'|ENOENT: no such file or directory, \w+ '([^']+)'"
    r"|Cannot find module '(/[^']+)'|([^\s:]+): (?:No such file|(?:command )?not found)"
)
_MOST_CHARS = 300


class Cause(NamedTuple):
    words: str
    output: str = ""  # the agent's own, where that shows it


def find_causes(found: Discovery, discoverer: Discoverer) -> list[Cause]:
    """The first is the likeliest root of the others."""
    events, end = found.outcome.events, found.outcome.events[-1]
    assert isinstance(end, RunEnd)
    has_acted = any(isinstance(event, Outbound) and event.role == "write" for event in events)
    causes = [Cause(f"The guard blocked {each.target}. {each.advice}") for each in events if isinstance(each, Blocked)]
    causes += [
        Cause(_sentence(problem))
        for problem in dict.fromkeys(each.problem for each in events if isinstance(each, Unserved))
    ]
    if found.has_failed or not has_acted:
        causes += _absent_servers(found)
    if end.reason in ("limit", "endless_wait"):
        return [*causes, _never_ended(found, end)]
    if (found.has_failed or not has_acted) and not causes and _wants_input(found, discoverer):
        words = "The agent waits for input, and was given none. Pipe in what you would type, and it becomes the job:"
        return [Cause(f"{words}\n  echo 'Refund order A-17' | indoubt init -- ...")]
    if found.has_failed:
        return [*causes, _failure(found)]
    for name, text in found.tool_errors.items():
        told = " ".join(text.split())[:_MOST_CHARS]
        words = f"The tool {name} failed, and the agent carried on. The model was told:\n  {told}"
        causes.append(Cause(f"{words}\nIf its arguments were wrong, mend them in the draft's script.{_guesses(found)}"))
    return causes if causes or has_acted else [_nothing_done(found)]


def describe_choices(found: Discovery, project: Project) -> list[str]:
    """What the draft does that the user may not expect."""
    agent, attempts, notes = found.contract.agent, found.outcome.observations.attempts, []
    if made_up := [name for name in agent.env if not is_secret_name(name) and name not in project.exported]:
        notes.append(f"your shell's variables are withheld, so the draft has made-up values for {', '.join(made_up)}")
    if outside := next((each.path for each in attempts if isinstance(each, PrivateWrite)), None):
        notes.append(f"the agent writes outside its folder, to {outside}. That went to a private layer")
    if agent.hide:
        notes.append(f"saved state makes the agent skip work, so each run starts without {' and '.join(agent.hide)}")
    return notes


def _absent_servers(found: Discovery) -> Iterator[Cause]:
    for attempt in found.outcome.observations.attempts:
        if isinstance(attempt, UnansweredPort) and server_on_port(attempt.port):
            yield Cause(describe_absent_server(attempt.port))


def _never_ended(found: Discovery, end: RunEnd) -> Cause:
    ports = [each.port for each in found.outcome.observations.attempts if isinstance(each, Listening)]
    if ports and found.contract.agent.trigger is None:
        request = f"'POST http://127.0.0.1:{ports[-1]}/PATH'"
        return Cause(f"The agent is a server. Say how it gets its job: --trigger {request} --trigger-json '{{}}'")
    if end.reason == "endless_wait":
        return Cause("The agent never ends: it waits for something that nothing will send it.", found.outcome.output)
    return Cause(f"The run was stopped at a limit: {end.detail}", found.outcome.output)


def _wants_input(found: Discovery, discoverer: Discoverer) -> bool:
    """Found by giving it a line, and seeing whether it takes that."""
    if found.contract.agent.stdin is not None or found.contract.agent.trigger is not None:
        return False
    exits = [event for event in found.outcome.events if isinstance(event, WorkerExit)]
    if exits and exits[-1].error == "EOFError":
        return True
    tables = found.tables | {"agent": found.tables["agent"] | {"stdin": "\n"}}
    return discoverer.run(tables).outcome.observations.has_read_stdin


def _failure(found: Discovery) -> Cause:
    events, output = found.outcome.events, found.outcome.output
    exit_ = [event for event in events if isinstance(event, WorkerExit)][-1]
    ending = output[-2000:]
    if exit_.answer:
        return Cause(f"The agent answered its trigger with {exit_.answer}.", output)
    if exit_.code < 0:
        return Cause(f"The agent died of {signal.Signals(-exit_.code).name}.", output)
    for service in found.outcome.observations.lacks_tables:
        words = f"The agent's database lacks a table. Name the files that make it, under [postgres.{service}]:"
        return Cause(f'{words}\n  schema = ["schema.sql"]\nOr pass --seed with the command that does.', output)
    if module := _MISSING_MODULE.search(ending):
        words = f"The agent needs {module[1] or module[2]}, which is not installed for its command."
        return Cause(f"{words} Install it, or activate the agent's environment first.", output)
    if names := variables_asked_for(ending):
        words = f"The agent needs a real value in the variable {names[0]}, and your shell's variables are withheld."
        return Cause(f'{words} Give it under [agent], as env = {{ {names[0]} = "..." }}, or in .env.', output)
    if file := _MISSING_FILE.search(ending):
        words = f"The agent needs {next(filter(None, file.groups()))}, which does not exist."
        return Cause(f"{words} A run sees the contract's folder, and has an empty HOME.", output)
    if any(isinstance(event, ModelReply) and event.action == "refuse" for event in events):
        return Cause("The agent sent its model a tool call with no result, which the real API refuses too.", output)
    if exit_.error:
        return Cause(f"The agent raised {exit_.error}.{_guesses(found)}", output)
    if re.search(r"(?im)^usage:", ending):
        return Cause(f"The agent printed its usage, and exited {exit_.code}. Give it its arguments after --.", output)
    return Cause(f"The agent exited {exit_.code}.{_guesses(found)}", output)


def _nothing_done(found: Discovery) -> Cause:
    seen, output = found.outcome.observations, found.outcome.output
    if suspicion := describe_outside_reads(found.outcome):
        return Cause(suspicion)
    for name, server in found.tables.get("mcp", {}).items():
        if "command" not in server:
            words = (
                f"The MCP server {name} is hosted, so its tools are not known. Save its answer to tools/list, and add"
            )
            return Cause(
                f'{words} under [mcp.{name}]:\n  tools = "tools.json"\nThen add a step that calls one to the script.'
            )
    if any(isinstance(event, WorkerExit) and event.idle_seconds for event in found.outcome.events):
        return Cause("The agent waits for a job. Name the command that queues one:\n  --enqueue 'python enqueue.py'")
    if seen.guessed_reads:
        return Cause(f"The agent only read, and found nothing to do.{_guesses(found)}", output)
    if found.author.parts and not seen.tool_schemas:
        words = "The agent gave its model no tools, and did nothing with the made-up answer."
        return Cause(f"{words} Put the answer that makes it act in the draft's script, or use --record.", output)
    if any(isinstance(event, DatabaseCall) for event in found.outcome.events):
        words = "The agent found nothing to do in its database, which starts empty. Name the command that fills it:"
        return Cause(f"{words}\n  --seed 'python seed.py'", output)
    function = (
        'If it acts some other way, name the function that does, as in:\n  [effects.email]\n  function = "mail.send"'
    )
    if called := ", ".join(seen.last_results):
        return Cause(f"The model called {called}, and none of them wrote to a service. {function}", output)
    if any(isinstance(event, Outbound) for event in found.outcome.events):
        return Cause(f"The agent only read from its services. {function}", output)
    return Cause(f"The agent ran to its end, and reached no service. {function}", output)


def _guesses(found: Discovery) -> str:
    lines = sorted(found.outcome.observations.guessed_reads)[:3]
    if lines:
        return " These reads got an empty or made-up answer. To give one its data, add:\n  " + "\n  ".join(lines)
    unknown = [route for service, route in writes_by_place(found) if service not in found.outcome.observations.profiles]
    if unknown and " " in unknown[-1]:
        return (
            f" {unknown[-1]} was answered with its own payload and an id. If it needs more, give the effect a `reply`."
        )
    return ""


def _sentence(words: str) -> str:
    return words if "." in words.partition(" ")[0] else words[:1].upper() + words[1:]
