"""A worker's variables. Few of the user's are passed on, since the rest may hold real credentials."""

import json
import os
import site
from pathlib import Path

import indoubt.tester.probe
from indoubt.tester.contract.model import Contract
from indoubt.tester.net.tls import Authority
from indoubt.tester.probe.protocol import BYTECODE_VARIABLE, HAND_OVER_VARIABLE, SETTINGS_VARIABLE, Settings, encode
from indoubt.tester.runner.preloading import SANDBOX_FOLDER, ForkServer
from indoubt.tester.runner.setup import HAND_OVER_ENDPOINT, Setup
from indoubt.tester.runner.shims import relay_command, write_shims
from indoubt.tester.runtimes.generic import Runtime
from indoubt.tester.sandbox.sandbox import Sandbox
from indoubt.tester.sandbox.syscalls import CONNECT_CALL
from indoubt.tester.sandbox.workspace import Workspace

PASSED_ON = (
    *("PATH", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONHOME", "NODE_PATH", "JAVA_HOME", "LD_LIBRARY_PATH"),
    *("UV_PROJECT_ENVIRONMENT", "UV_PYTHON", "PYENV_VERSION"),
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
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "npm_config_update_notifier": "false",
    "UV_OFFLINE": "1",
}
# Launchers find their interpreters under the user's home, and a run has a home of its own.
_TOOL_FOLDERS = {
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
    "PYENV_ROOT": ".pyenv",
    "ASDF_DATA_DIR": ".asdf",
    "VOLTA_HOME": ".volta",
    "RUSTUP_HOME": ".rustup",
}
_BOOT_FOLDER = Path(indoubt.tester.probe.__file__).parent / "boot"
_NODE_PROBE = _BOOT_FOLDER.with_name("node") / "sites.cjs"
_FORKED_HASH_SEED = "0"


def init_launch(setup: Setup, server: ForkServer | None, workspace: Workspace) -> tuple[list[str], dict[str, str]]:
    """The interpreter of a sandbox's first process, and its variables."""
    variables = {"PYTHONHASHSEED": _FORKED_HASH_SEED} | _base_variables(setup.contract, workspace)
    if server is None:
        variables.pop("PYTHONHOME", None)
        return Runtime().init_interpreter, variables
    own = wrappers_variables(server, workspace)
    return server.runtime.init_interpreter, variables | own


def wrappers_variables(server: ForkServer, workspace: Workspace) -> dict[str, str]:
    return {name: value.replace(SANDBOX_FOLDER, workspace.seen_folder) for name, value in server.variables.items()}


def worker_variables(setup: Setup, sandbox: Sandbox, authority: Authority | None) -> dict[str, str]:
    workspace = sandbox.workspace
    variables = _base_variables(setup.contract, workspace)
    for endpoint in setup.endpoints:
        for name, value in endpoint.variables.items():
            variables[name] = value.replace("{port}", str(sandbox.port_of(endpoint.name)))
    if authority is not None:
        variables |= authority.trust_variables(variables)
        if any(server.tls for server in setup.contract.tables.get("postgres", {}).values()):
            variables["PGSSLROOTCERT"] = str(authority.file)
    if setup.stdio_servers and not setup.program.runtime.has_probe:
        shims = write_shims(setup.stdio_servers, sandbox)
        variables["PATH"] = f"{shims}{os.pathsep}{variables.get('PATH', os.defpath)}"
    if setup.hands_over:
        variables[HAND_OVER_VARIABLE] = f"{workspace.seen_folder}/{HAND_OVER_ENDPOINT}"
    settings = Settings(
        folder=workspace.seen_folder,
        project=str(setup.contract.folder),
        workdir=workspace.workdir,
        has_clock=not setup.options.cold,
        entry_packages=[package for program in setup.programs if (package := program.runtime.entry_package)],
        authority=None if authority is None else str(authority.file),
        hosts=sorted({host for each in setup.endpoints if each.has_tls for host, _ in each.addresses} - {"*"}),
        connect_call=CONNECT_CALL,
        stand_in_ports=[sandbox.port_of(endpoint.name) for endpoint in setup.endpoints if endpoint.variables],
        functions=setup.functions,
        framework_hooks=[hook for needs in setup.needs.values() for hook in needs.framework_hooks],
        # Each is known by the last word of its command, since the agent may spell the rest differently.
        stdio_servers={name: os.path.basename(words[-1]) for name, words in setup.stdio_servers.items()},
        relay=relay_command(workspace),
    )
    return variables | {SETTINGS_VARIABLE: encode(settings).decode()}


def _base_variables(contract: Contract, workspace: Workspace) -> dict[str, str]:
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    for name, usual in _TOOL_FOLDERS.items():
        if os.path.isdir(folder := os.environ.get(name) or os.path.expanduser(f"~/{usual}")):
            variables[name] = folder
    if _has_environment(contract.folder):
        variables["UV_NO_SYNC"] = "1"  # or `uv run` would reinstall a project whose copy is at another path
    elif os.path.isdir(cache := _uv_cache()):
        variables["UV_CACHE_DIR"] = workspace.as_linked(cache)  # which holds all that it can install offline
    variables |= _QUIET | {
        "HOME": workspace.home,
        "PWD": workspace.workdir,
        "TMPDIR": workspace.temporary,
        "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",  # an overlay is another file system than the repository above it
        "PYTHONUSERBASE": site.getuserbase(),  # or the new HOME would hide `pip install --user`
        "PYTHONUNBUFFERED": "1",  # a claim is judged as of when it is printed
        BYTECODE_VARIABLE: workspace.bytecode_folder,
        "NODE_COMPILE_CACHE": f"{workspace.bytecode_folder}/node",
        "OPENAI_API_KEY": "sk-indoubt-stand-in",
        "ANTHROPIC_API_KEY": "sk-ant-indoubt-stand-in",
    }
    variables |= contract.agent.env
    variables["NODE_OPTIONS"] = (
        f"--require {json.dumps(str(_NODE_PROBE), ensure_ascii=False)} {variables.get('NODE_OPTIONS', '')}".strip()
    )
    own = contract.agent.env.get("PYTHONPATH")
    base, entries = (contract.folder, own) if own else (Path.cwd(), os.environ.get("PYTHONPATH", ""))
    paths = [str(base / entry) for entry in entries.split(os.pathsep) if entry]
    return variables | {"PYTHONPATH": os.pathsep.join([str(_BOOT_FOLDER), *paths])}


def _uv_cache() -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "uv")
    return os.path.realpath(os.environ.get("UV_CACHE_DIR") or usual)


def _has_environment(project: Path) -> bool:
    roots = (folder for folder in (project, *project.parents) if (folder / "pyproject.toml").is_file())
    return any((root / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv") / "pyvenv.cfg").is_file() for root in roots)
