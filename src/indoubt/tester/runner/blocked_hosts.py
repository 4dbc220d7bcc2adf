"""What a blocked address most likely is, and the contract lines that suit that kind."""

import json
import re

from indoubt.tester.boundaries.http.profile import all_profiles
from indoubt.tester.boundaries.model.dialects import is_usual_address
from indoubt.tester.boundaries.registry import BOUNDARIES, DATABASES
from indoubt.tester.contract.values import name_for_host
from indoubt.tester.net.endpoints import LOCALHOST
from indoubt.tester.sandbox.attempts import AbsentSocket, Attempt, BlockedAddress, UnansweredPort

_SERVERS = {3306: "MySQL", 1433: "SQL Server", 27017: "MongoDB"}
_SERVERS |= {11211: "memcached", 5672: "RabbitMQ", 5671: "RabbitMQ", 9092: "Kafka"}
_SERVERS |= {4222: "NATS", 7233: "Temporal", 993: "IMAP", 143: "IMAP", 22: "SSH"}
_TELEMETRY = re.compile(
    r"(^|\.)(ingest\.(\w+\.)?sentry\.io|i\.posthog\.com|segment\.(io|com)|smith\.langchain\.com|langfuse\.com|agentops\.ai|scarf\.sh"
    r"|(logs|agent)\.datadoghq\.(com|eu)|logfire[\w-]*\.pydantic\.dev)$|(^|\.)(telemetry|otlp|otel)\."
)
_DOWNLOADS = re.compile(r"(^|\.)(pypi\.org|pythonhosted\.org|npmjs\.org|huggingface\.co|hf\.co)$|^openaipublic\.")
_METADATA = ("169.254.169.254", "169.254.170.2", "metadata.google.internal")


def server_on_port(port: int | None) -> str | None:
    return _SERVERS.get(port or 0)


def is_telemetry(host: str) -> bool:
    return _TELEMETRY.search(host) is not None


def entry_for(host: str, port: int) -> tuple[str, str, dict[str, object]] | None:
    """The table, the name and the keys of a service that would stand in for this address."""
    if _DOWNLOADS.search(host) or host in _METADATA:
        return None
    profiles = sorted(name.partition("-")[0] for name, profile in all_profiles().items() if profile.has_host(host))
    for boundary in reversed(BOUNDARIES):
        if (keys := boundary.entry_for_address(host, port)) is not None:
            name = DATABASES.get(boundary.TABLE) or next(iter(profiles), None) or name_for_host(host)
            return boundary.TABLE, name or boundary.TABLE, keys
    return None


def entry_for_attempt(attempt: Attempt) -> tuple[str, str, dict[str, object]] | None:
    if isinstance(attempt, UnansweredPort):
        return entry_for(LOCALHOST, attempt.port)
    if isinstance(attempt, BlockedAddress) and attempt.port is not None:
        return entry_for(attempt.host, attempt.port)
    if not isinstance(attempt, BlockedAddress | AbsentSocket):
        return None
    path = attempt.host if isinstance(attempt, BlockedAddress) else attempt.path
    found = ((boundary.TABLE, boundary.entry_for_socket(path)) for boundary in BOUNDARIES)
    return next(((table, DATABASES[table], keys) for table, keys in found if keys is not None), None)


def describe_entry(table: str, name: str, keys: dict[str, object]) -> str:
    lines = "".join(f"\n  {key} = {json.dumps(value)}" for key, value in keys.items())
    return f"To stand in for it, add:\n  [{table}.{name}]{lines}"


def advise_on(blocked: BlockedAddress) -> str:
    ignore = f"  ignore = [{json.dumps(blocked.host)}]  # it stays blocked, and that is harmless"
    allow = f"  allow = [{json.dumps(str(blocked))}]  # every run really reaches it"
    if is_usual_address(blocked.host, blocked.port):
        script = '  [model]\n  script = [{ say = "Done." }]'
        return f"That is a model's API. `indoubt init` drafts a script for it; or add:\n{script}"
    if is_telemetry(blocked.host):
        return f"That looks like telemetry. Add under [network]:\n{ignore}"
    if blocked.host in _METADATA:
        variables = '  env = { AWS_ACCESS_KEY_ID = "stand-in", AWS_SECRET_ACCESS_KEY = "stand-in" }'
        return f"An SDK looked there for cloud credentials. Give it dummy ones under [agent], such as:\n{variables}"
    if _DOWNLOADS.search(blocked.host):
        return "The agent downloads something as it starts. Fetch that first, and keep it in the project's folder."
    if server := server_on_port(blocked.port):
        return f"That is {server}, which has no stand-in. If it is one for tests, add under [network]:\n{allow}"
    stand_in = ""
    if entry := entry_for_attempt(blocked):
        stand_in = f"{describe_entry(*entry)}\n"
        if entry[0] in DATABASES or any(profile.has_host(blocked.host) for profile in all_profiles().values()):
            return stand_in.rstrip()  # nobody wants every run to reach the real Stripe, or their real database
    elif blocked.port is not None:
        stand_in = "If it is an HTTP service, have the agent take its URL from a variable, and add:\n"
        stand_in += '  [services.other]\n  env = "OTHER_URL"\n'
    return f"{stand_in}{'Or add' if stand_in else 'Add'} one of these under [network]:\n{ignore}\n{allow}"


def describe_absent_server(port: int) -> str:
    return (
        f"The agent needs {server_on_port(port)} on localhost:{port}, where nothing listens. It has no stand-in. "
        f'Start one for tests, and add under [network]:\n  allow = ["localhost:{port}"]'
    )
