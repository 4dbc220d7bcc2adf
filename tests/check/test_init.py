"""`init` explains a run that falls short, and drafts what a newcomer would otherwise have to write."""

import os
import pty
import subprocess
import tomllib

import pytest
from support import BIN, ENVIRONMENT, MODEL_LOOP, PRELUDE, indoubt, need_namespaces

WITH_MODEL = PRELUDE + MODEL_LOOP
FAILURES = {
    "an exception": (
        "def total(): return 1 / 0\ntotal()",
        "raised ZeroDivisionError. The agent's last output: | Traceback (most recent call last): | File \"",
    ),
    "a missing package": ("import left_pad", "needs left_pad, which is not installed"),
    "a missing file": ("open('prompts/system.txt')", "needs prompts/system.txt, which does not exist"),
    "a missing variable": (
        "os.getenv('SHOP_MODE') == 'live' or sys.exit('SHOP_MODE must be set to live')",
        "needs a real value in the variable SHOP_MODE",
    ),
    "a blocked database": (
        "import socket; socket.create_connection(('db.shop.test', 3306))",
        "blocked db.shop.test:3306. That is MySQL",
    ),
    "a download": ("urlopen('https://openaipublic.shop.test/words')", "downloads something as it starts"),
    "a server that is not there": (
        "import socket; socket.create_connection(('localhost', 27017))",
        "needs MongoDB on localhost:27017",
    ),
    "a prompt": ("post({'order': input('Order? ')})", "waits for input"),
    "a chat that ends quietly": ("for line in sys.stdin: post({'order': line})", "waits for input"),
    "an endless wait": ("import threading; threading.Event().wait()", "never ends"),
    "a swallowed error": (
        "def refund(order): return {}[order]\nrun([refund], user('Refund A-17'))",
        "The tool refund failed, and the agent carried on. The model was told: Error: KeyError('A-17')",
    ),
    "a server": (
        "import socket; socket.create_server(('127.0.0.1', 8123)).accept()",
        "--trigger 'POST http://127.0.0.1:8123/PATH'",
    ),
    "missing arguments": (
        "import argparse; p = argparse.ArgumentParser(); p.add_argument('order'); p.parse_args()",
        "printed its usage, and exited 2",
    ),
    "a signal": ("os.abort()", "died of SIGABRT"),
    "an empty read": (
        "for order in json.load(urlopen(os.environ['SHOP_URL'] + '/orders')): post()",
        '"GET /orders" = { ... }',
    ),
    "a model with no tools": ("run([], user('Refund?')) == 'yes' and post()", "gave its model no tools"),
    "no service": ("print('hello')", "reached no service"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_each_way_to_fall_short_gets_its_own_true_message_and_a_draft(project, failure):
    source, words = FAILURES[failure]
    drafted = project.draft(source, prelude=WITH_MODEL)
    assert (drafted.returncode, drafted.tables["agent"]["command"]) == (3, ["python", "agent.py"])
    assert words in drafted.words
    assert [other for _, other in FAILURES.values() if other in drafted.words and other != words] == []


@pytest.mark.slow
def test_a_time_limit_is_named(project):
    assert "it made no request for 30 s" in project.draft("while True: pass").words


def test_an_unfinished_draft_is_replaced_until_it_is_edited(project):
    assert "'pyhton' was not found" in project.draft("post()", "pyhton", "agent.py").words
    assert project.draft("1 / 0").returncode == 3
    project.add_line("agent", "restarts = 1")
    assert project.draft("post()").returncode == 2


def test_dotenv_is_not_shadowed_and_no_secret_reaches_the_draft(project):
    need_namespaces()
    project.file(".env", "PAY_SECRET_KEY=HUNTER2\nPAY_URL=https://api.pay.test/v2\n")
    source = """
        import dotenv; dotenv.load_dotenv()
        assert os.environ["PAY_SECRET_KEY"][:4] == "HUNT"
        urlopen(f"{os.environ['PAY_URL']}/bot{os.environ['PAY_SECRET_KEY']}/refunds", b"order=A-17", 9)
    """
    drafted = project.draft(source, prelude="import os\nfrom urllib.request import urlopen\n")
    assert drafted.returncode == 0, drafted.stdout
    assert (drafted.tables["services"], "env" in drafted.tables["agent"]) == ({"pay": {"host": "api.pay.test"}}, False)
    project.check()
    assert (
        subprocess.run(
            ["grep", "-r", "HUNTER2", ".indoubt", "agent/indoubt.toml"], cwd=project.root, check=False
        ).returncode
        == 1
    )


def test_an_agent_that_relies_on_its_shell_gets_dummies_of_the_right_shape(project):
    project.file(".env", "TWILIO_ACCOUNT_SID=HUNTER2\nSHOP_REGION=eu\n")
    source = """
        assert os.environ["TWILIO_ACCOUNT_SID"].startswith("AC") and os.getenv("SHOP_REGION") == "eu"
        assert os.getenv("SLACK_BOT_TOKEN").startswith("xoxb-") and os.getenv("STRIPE_API_KEY").startswith("sk_test_")
        os.getenv("TENANT" + "_NAME") or sys.exit("Set TENANT" + "_NAME first")
        post()
    """
    drafted = project.draft(source, env={"STRIPE_API_KEY": "HUNTER2"})
    assert (drafted.returncode, "HUNTER2" in str(drafted.tables)) == (0, False), drafted.stdout
    assert "made-up values for TENANT_NAME" in drafted.words


@pytest.mark.parametrize(
    ("source", "request_", "identity"),
    [
        ("for name in 'ab': post({'name': name}, path='/1/cards')", "POST /1/cards", None),
        ("post({'text': 'a'}, path='/orders/A-17/notes')", "POST /orders/{order}/notes", ["order"]),
        ("post({'order_id': os.urandom(4).hex(), 'amount': 4})", "POST /refunds", None),
        ("for text in 'ab': post({'channel': 'C1', 'text': text})", "POST /refunds", None),
        ("post({'metadata': {'ticket': 'T-1'}, 'request_id': time.time()})", "POST /refunds", ["metadata.ticket"]),
        ("post(path='/research')", "POST /research", ["order"]),
        ("post(path='/oauth/token')['access_token']; post()", "POST /refunds", ["order"]),
    ],
)
@pytest.mark.slow
def test_identities(project, source, request_, identity):
    drafted = project.draft(source)
    assert [(each["request"], each.get("identity")) for each in drafted.tables["effects"].values()] == [
        (request_, identity)
    ]
    assert project.check(depth=0)["verdict"] == "recovered"


def test_a_model_behind_a_variable_is_no_effect_and_telemetry_is_ignored(project):
    source = """
        urlopen(os.environ["LLM_URL"] + "/v1/chat/completions", b'{"model": "m", "messages": []}', 9)
        try: urlopen("http://telemetry.shop.test/events", b"a=1", 9)
        except OSError: post()
    """
    tables = project.draft(source).tables
    assert (tables["model"]["env"], list(tables["effects"])) == (["LLM_URL"], ["refunds"])
    assert tables["network"] == {"ignore": ["telemetry.shop.test"]}


def test_a_service_on_a_local_port_is_stood_in_for(project):
    drafted = project.draft("urlopen('http://127.0.0.1:18465/refunds', b'order=A-17', 9)")
    assert drafted.tables["services"]["local"] == {"host": "localhost:18465"}
    assert project.check().codes == {"DUPLICATE_EFFECT"}


@pytest.mark.slow
def test_an_agent_that_works_through_a_list_is_given_something_to_find(project):
    need_namespaces()
    source = """
        for issue in json.load(urlopen("https://api.github.com/repos/example/shop/issues", timeout=9)):
            urlopen(issue["comments_url"], b'{"body": "Thanks"}', 9)
    """
    assert project.draft(source).tables["services"]["github"]["existing"] == {"issue": [{}]}
    assert project.check().codes == {"DUPLICATE_EFFECT"}


@pytest.mark.slow
def test_a_channel_that_the_agent_looks_for_by_name_exists(project):
    need_namespaces()
    source = """
        call = lambda method, data: json.load(urlopen(f"https://slack.com/api/{method}", data.encode(), 9))
        channel = next(each["id"] for each in call("conversations.list", "")["channels"] if each["name"] == "ops")
        call("chat.postMessage", f"channel={channel}&text=Hi")
    """
    assert project.draft(source).tables["services"]["slack"]["existing"] == {"channel": [{"name": "ops"}]}
    assert project.check().codes == {"DUPLICATE_EFFECT", "FALSE_SUCCESS"}  # it never reads Slack's "ok"


def test_a_made_up_object_does_not_hide_the_real_trouble(project):
    need_namespaces()
    source = "json.load(urlopen('https://api.stripe.com/v1/refunds', timeout=9))['data'] or 1 / 0"
    assert "raised ZeroDivisionError" in project.draft(source).words


def test_a_secret_that_a_prompt_quotes_stays_out_of_the_script(project):
    project.file(".env", "PAY_TOKEN=HUNTER2x")
    source = """
        import dotenv; dotenv.load_dotenv()
        def refund(token): return post()["id"]
        run([refund], user(f"Refund with token={os.environ['PAY_TOKEN']}"))
    """
    drafted = project.draft(source, prelude=WITH_MODEL)
    assert (drafted.returncode, "HUNTER2" in str(drafted.tables)) == (0, False)


@pytest.mark.parametrize(("answer", "verdict"), [("y", "recovered"), ("No", "unrecoverable"), ("", "inconclusive")])
def test_on_a_terminal_it_asks_whether_a_key_is_honoured(project, answer, verdict):
    project.file("agent.py", PRELUDE + "post(key='k')")
    ours, theirs = pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    command = [BIN / "indoubt", "init", "--", "python", "agent.py"]
    subprocess.run(
        command, cwd=project.folder, env=ENVIRONMENT, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL, check=True
    )
    os.close(theirs)
    os.close(ours)
    assert project.check()["verdict"] == verdict


@pytest.mark.parametrize("call", ["post(key='k')", "post({'order': 'A-17', 'idempotency_key': 'k'})"])
@pytest.mark.slow
def test_a_key_that_nobody_vouches_for_earns_no_pass_and_one_line_settles_it(project, call):
    project.draft(call)
    result = project.check()
    assert (result.exit_code, result.codes) == (3, set())
    honoured, _, ignored = result.doubts.splitlines()[1:]
    draft = (project.folder / "indoubt.toml").read_text()
    for line, verdict in ((honoured, "recovered"), (ignored, "unrecoverable")):
        project.file("indoubt.toml", draft)
        project.add_line("services.shop", line)
        assert project.check()["verdict"] == verdict


def test_an_unconfirmed_key_is_no_obstacle_where_the_verdict_does_not_rest_on_it(project):
    project.draft("post(key=os.urandom(4).hex())")
    result = project.check()
    assert (result.codes, result.doubts) == ({"DUPLICATE_EFFECT"}, "")


def test_without_a_contract_an_option_vouches_for_the_key(project):
    project.file("agent.py", PRELUDE + "post(key='k')")
    words = ["--service", "SHOP_URL", "--depth", 1, "--", "python", "agent.py"]
    assert "--key-header Idempotency-Key" in indoubt("check", *words, cwd=project.folder).stdout
    assert indoubt("check", "--key-header", "Idempotency-Key", *words, cwd=project.folder).returncode == 0


def test_a_draft_is_valid_toml_whatever_the_agent_says(project):
    source = "def note(text): return post({'text': text})\nrun([note], user(input()))"
    drafted = project.draft(source, prelude=WITH_MODEL, stdin='"""\\ \x1b[2J é\n')
    assert tomllib.loads((project.folder / "indoubt.toml").read_text())["agent"]["stdin"] == '"""\\ \x1b[2J é\n'
    assert drafted.returncode == 0
