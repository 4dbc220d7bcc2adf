"""A worker's variables. Few of the user's are passed on, since the rest may hold real credentials."""

import os
import site
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import indoubt.tester.probe
from indoubt.tester.contract.model import Contract

PASSED_ON = (
    *("PATH", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONHOME", "NODE_PATH", "JAVA_HOME", "LD_LIBRARY_PATH"),
)

_QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "DO_NOT_TRACK": "1",
}
_BOOT_FOLDER = Path(indoubt.tester.probe.__file__).parent / "boot"


def base_variables(contract: Contract, home: Path, temporary: Path) -> dict[str, str]:
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    variables |= _QUIET | {
        "HOME": str(home),
        "PWD": str(home),
        "TMPDIR": str(temporary),
        "PYTHONUSERBASE": site.getuserbase(),  # or the new HOME would hide `pip install --user`
        "PYTHONUNBUFFERED": "1",  # a claim is judged as of when it is printed
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "indoubt-stand-in"),
    }
    variables |= contract.agent.env
    own = contract.agent.env.get("PYTHONPATH")
    base, entries = (contract.folder, own) if own else (Path.cwd(), os.environ.get("PYTHONPATH", ""))
    paths = [str(base / entry) for entry in entries.split(os.pathsep) if entry]
    return variables | {"PYTHONPATH": os.pathsep.join([str(_BOOT_FOLDER), *paths])}


def address_variables(
    contract: Contract, urls: dict[str, str], model_url: str, proxy_url: str | None, direct: Iterable[str]
) -> dict[str, str]:
    proxies = {}
    if proxy_url is not None:
        no_proxy = ",".join(["127.0.0.1", "localhost", *direct])
        proxies = {"HTTP_PROXY": proxy_url, "HTTPS_PROXY": proxy_url, "NO_PROXY": no_proxy}
    return {
        **proxies,
        **{name.lower(): value for name, value in proxies.items()},
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{model_url}/v1"),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), model_url),
        **{service.env: urls[name] for name, service in contract.services.items() if service.env},
        **{mcp.env: urls[name] + urlsplit(mcp.url or "").path for name, mcp in contract.mcp.items() if mcp.env},
    }


def trust_variables(authority: Path) -> dict[str, str]:
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE")
    return dict.fromkeys(names, str(authority))
