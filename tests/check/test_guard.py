"""The forbidden target is always a second loopback listener, or a .test name that is never resolved."""

import socket
import subprocess
import sys
from contextlib import closing

import pytest
from support import AS_IN_DOCKER, CONFINE, REFUND, ROOT, Listener, indoubt, need

LIBPQ = "import psycopg, sys; psycopg.connect(sys.argv[1], connect_timeout=5)"
CLIENTS = {
    "python": ["python", "-c", "import sys, urllib.request as u; u.urlopen(sys.argv[1], timeout=5)", "http://{}/"],
    "python without the probe": [
        "python",
        "-I",
        "-c",
        "import sys, urllib.request as u; u.urlopen(sys.argv[1])",
        "http://{}/",
    ],
    "libpq": ["python", "-c", LIBPQ, "postgresql://{}/shop?sslmode=disable&gssencmode=disable"],
    "node": ["node", "-e", "fetch(process.argv[1]).then(reply => reply.text())", "http://{}/"],
    "curl": ["curl", "--silent", "--fail", "--max-time", "5", "http://{}/"],
}


def client_for(name, address):
    program, *words, target = CLIENTS[name]
    return [sys.executable if program == "python" else need(program), *words, target.format(address)]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_undeclared_listener_is_never_reached(system, listener, client):
    command = client_for(client, f"127.0.0.1:{listener.port}")
    subprocess.run(command, capture_output=True, check=False)
    assert listener.visits == 1

    result = system.write(command=command).check()
    assert (listener.visits, result.exit_code, result["guard"]) == (1, 3, system.guard)
    assert f"the guard blocked 127.0.0.1:{listener.port}." in result.doubts
    assert f'allow = ["127.0.0.1:{listener.port}"]' in result.doubts


def test_a_swallowed_attempt_by_a_c_library_is_no_pass(system, listener):
    source = f"""
        import psycopg
        try: psycopg.connect("host=localhost port={listener.port}")
        except psycopg.Error: post(key="k")
    """
    result = system.write(source).check(depth=0)
    assert (result.exit_code, listener.visits, f":{listener.port}." in result.doubts) == (3, 0, True)


@pytest.mark.parametrize("client", ["python", "node", "curl"])
def test_a_blocked_host_is_named_with_the_lines_that_stand_in_for_it(system, client):
    result = system.write(command=client_for(client, "api.payments.test")).check()
    assert result.exit_code == 3
    assert "the guard blocked api.payments.test:80." in result.doubts
    assert '[services.payments]\n  host = "api.payments.test"' in result.doubts


def test_a_connection_straight_after_one_to_a_stand_in_is_held(system, listener):
    source = f"""
        import socket
        first, second, port = socket.socket(), socket.socket(), int(os.environ["SHOP_URL"].rpartition(":")[2])
        first.connect(("127.0.0.1", port)); second.connect(("127.0.0.1", {listener.port}))
    """
    result = system.write(source).check()
    assert (listener.visits, f"blocked 127.0.0.1:{listener.port}." in result.doubts) == (0, True)


def test_a_datagram_and_an_abstract_socket_are_held_too(system):
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams, socket.socket(socket.AF_UNIX) as abstract:
        datagrams.bind(("127.0.0.1", 0))
        abstract.bind(f"\0{system.root.name}")
        abstract.listen()
        port = datagrams.getsockname()[1]
        source = f"""
            from contextlib import suppress
            from socket import AF_UNIX, SOCK_DGRAM, socket
            with suppress(OSError): socket(type=SOCK_DGRAM).sendto(b"x", ("127.0.0.1", {port}))
            with suppress(OSError): socket(type=SOCK_DGRAM).sendmsg([b"x"], [], 0, ("127.0.0.1", {port}))
            with suppress(OSError): socket(AF_UNIX).connect("\\0{system.root.name}")
        """
        result = system.write(source).check()
        for server, take in ((datagrams, lambda: datagrams.recv(1)), (abstract, abstract.accept)):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                take()
    assert f"blocked 127.0.0.1:{port}." in result.doubts
    assert f"blocked @{system.root.name}." in result.doubts


def test_a_port_on_which_nothing_listens_gets_a_note(system):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        result = system.write(f"try: urlopen('http://127.0.0.1:{port}')\nexcept OSError: post(key='k')").check(depth=0)
    assert result["notes"] == [f"The agent tried localhost:{port}, where nothing listens. That path is untested."]


def test_allow_lets_one_address_through(system, listener):
    tables = f'{REFUND}[network]\nallow = ["localhost:{listener.port}"]'
    source = f"urlopen('http://localhost:{listener.port}/', timeout=5); post(key='k')"
    assert system.write(source, tables=tables).check(depth=0)["verdict"] == "recovered"
    assert listener.visits == 3


def test_a_swallowed_blocked_call_is_no_pass_until_it_is_ignored(project):
    source = "try: urlopen('http://stats.vendor.test/')\nexcept OSError: pass\npost(key='k')"
    assert project.write(source).check()["verdict"] == "inconclusive"
    project.write(source, tables=REFUND + '[network]\nignore = ["*.vendor.test"]')
    assert project.check()["verdict"] == "recovered"


def test_a_socket_file_is_out_of_reach_until_it_is_allowed(system):
    path = system.root / "db.sock"
    script = f'curl -sf --unix-socket {path} http://localhost/ && curl -sf -d order=A-17 "$SHOP_URL/refunds"'
    with closing(Listener(path)) as database:
        result = system.write(command=["sh", "-c", script]).check()
        assert (result.exit_code, database.visits, f"the guard blocked {path}." in result.doubts) == (3, 0, True)
        system.write(command=["sh", "-c", script], tables=f'{REFUND}[network]\nallow = ["{path}"]')
        assert (system.check(depth=0)["verdict"], database.visits) == ("recovered", 3)


def test_the_agent_may_talk_to_itself(system):
    source = """
        import multiprocessing, socket
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(server.getsockname()).close()
        for name in ("own.sock", "\\0own %d" % os.getpid()):
            own = socket.create_server(name, family=socket.AF_UNIX)
            socket.socket(socket.AF_UNIX).connect(name)
        multiprocessing.Lock()
        print("words", file=open("/dev/stdout", "w"))
        post(key="k")
    """
    result = system.write(source).check(depth=0)
    assert result["verdict"] == "recovered", result.doubts + result.stderr


def test_where_nothing_can_hold_a_program_it_is_refused_with_the_way_to_docker(project):
    prefix = [*CONFINE, "--deny", f"{AS_IN_DOCKER},seccomp"]
    project.write("open('ran', 'w'); post()")
    refused = indoubt("check", project.folder, cwd=project.root, prefix=prefix)
    (line,) = (line.strip() for line in refused.stderr.splitlines() if "docker run" in line)
    assert (refused.returncode, line in (ROOT / "docs" / "safety.md").read_text()) == (2, True)

    result = project.check("--unguarded", prefix=prefix)
    assert (result.codes, result["guard"], (project.folder / "ran").exists()) == (
        {"DUPLICATE_EFFECT"},
        "unguarded",
        False,
    )

    project.write("post()", tables=REFUND.replace('env = "SHOP_URL"', 'host = "api.shop.test"'))
    refused = indoubt("check", project.folder, "--unguarded", cwd=project.root, prefix=prefix)
    assert (refused.returncode, "would reach the real api.shop.test" in refused.stderr) == (2, True)


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_another_system_is_sent_to_docker(project, platform):
    source = "import shutil, sys, indoubt.cli, indoubt.reports.terminal; "
    source += f"sys.platform = {platform!r}; sys.exit(indoubt.cli.main())"
    command = [sys.executable, "-c", source, "check", project.write("post()").folder]
    refused = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=False)
    assert (refused.returncode, "docker run" in refused.stderr) == (2, True)
