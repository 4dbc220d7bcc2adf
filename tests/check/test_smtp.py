"""Mail from real clients. Its hosts are .test names that are never resolved."""

import json
import tomllib

import pytest
from support import indoubt, need

from indoubt.common.inputs import InputError
from indoubt.tester.inputs.contract_file import load_contract

HOST = '[smtp.mail]\nhost = "smtp.mail.test"\n'
LOST_250 = {"event": "smtp.message", "ordinal": 1, "kind": "reset", "phase": "after"}
MESSAGE = """
import smtplib, ssl
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
def message():
    mail = EmailMessage()
    mail["From"], mail["To"], mail["Subject"] = "shop@x.test", "a@x.test", "Reçu A-17"
    mail["Date"], mail["Message-ID"] = formatdate(), make_msgid(domain="x.test")
    mail.set_content("Thank you.\\n.\\n..and goodbye")
    mail.add_alternative("<p>Thank you.</p>", subtype="html")
    return mail
context = ssl.create_default_context()
"""
CONNECTIONS = {
    "plain": (HOST, "smtp = smtplib.SMTP('smtp.mail.test', 25, timeout=9)"),
    "starttls and login": (
        HOST,
        "smtp = smtplib.SMTP('smtp.mail.test', 587, timeout=9); smtp.starttls(context=context); smtp.ehlo()\n"
        "smtp.user, smtp.password = 'u', 'p'; smtp.auth('LOGIN', smtp.auth_login, initial_response_ok=False)",
    ),
    "implicit tls": (
        HOST,
        "smtp = smtplib.SMTP_SSL('smtp.mail.test', timeout=9, context=context); smtp.login('u', 'p')",
    ),
    "localhost": ('[smtp.mail]\nhost = "127.0.0.1"\nport = 8025', "smtp = smtplib.SMTP('localhost', 8025, timeout=9)"),
    "variables": (
        '[smtp.mail]\nhost_env = "MAIL_HOST"\nport_env = "MAIL_PORT"\nport = 4650\nimplicit_tls = true',
        "smtp = smtplib.SMTP_SSL(os.environ['MAIL_HOST'], int(os.environ['MAIL_PORT']), timeout=9, context=context)",
    ),
}
SEND = "\nsmtp.send_message(message())"


@pytest.mark.parametrize("name", CONNECTIONS)
def test_a_lost_250_makes_a_restart_send_the_message_again(project, name):
    tables, connect = CONNECTIONS[name]
    result = project.write(MESSAGE + connect + SEND, tables=tables).run(LOST_250, words=["--keep-payloads"])
    assert result.codes == {"DUPLICATE_EFFECT"}, result.doubts + result.stderr
    assert result.events("smtp.message")[0]["payload"] == {
        "from": "shop@x.test",
        "to": "a@x.test",
        "subject": "Reçu A-17",
        "text": "Thank you.\n.\n..and goodbye",
        "html": "<p>Thank you.</p>",
    }


@pytest.mark.parametrize(
    "words",
    ['--ssl-reqd "$SMTP_URL"', "-u u:p --login-options AUTH=LOGIN smtps://smtp.mail.test"],
    ids=["url and starttls", "implicit tls"],
)
def test_curl_with_and_without_namespaces(system, words):
    system.file("mail.txt", "Subject: Hi\r\n\r\nHello\r\n")
    script = (
        f"{need('curl')} -sS -m 5 --mail-from s@x.test --mail-rcpt b@x.test --mail-rcpt a@x.test -T mail.txt {words}"
    )
    tables = HOST + 'env = "SMTP_URL"\n[effects.receipt]\nidentity = ["to", "subject"]'
    (finding,) = system.write(command=["sh", "-c", script], tables=tables).run(LOST_250)["findings"]
    assert (finding["effect"], finding["identity"]) == ("receipt", {"to": "a@x.test, b@x.test", "subject": "Hi"})


def test_node_sends_two_messages_in_one_write(project):
    script = """
        const mail = to => `MAIL FROM:<>\\r\\nRCPT TO:<${to}>\\r\\nDATA\\r\\n.\\r\\n`;
        const socket = require("tls").connect({host: "smtp.mail.test", servername: "smtp.mail.test", port: 465});
        socket.once("data", () => socket.write(`EHLO me\\r\\n${mail("a@x.test")}${mail("b@x.test")}QUIT\\r\\n`));
    """
    result = project.write(command=[need("node"), "-e", script], tables=HOST).check("--keep-payloads", depth=0)
    assert [each["payload"]["to"] for each in result.events("smtp.message")] == ["a@x.test", "b@x.test"]
    assert result["verdict"] == "recovered"


def test_a_message_sent_again_through_a_backup_server_is_a_duplicate(project):
    source = """
for host in ("smtp.mail.test", "smtp.backup.test"):
    try: smtplib.SMTP(host, 25, timeout=9).send_message(message())
    except OSError: continue
    break
"""
    project.write(MESSAGE + source, tables=HOST + '[smtp.backup]\nhost = "smtp.backup.test"')
    assert project.run(LOST_250).codes == {"DUPLICATE_EFFECT"}


SENDER = """
def send():
    with smtplib.SMTP(os.environ["SMTP_HOST"], int(os.environ["SMTP_PORT"]), timeout=9) as smtp:
        smtp.starttls(context=context)
        smtp.login(os.environ["SMTP_USER"], os.environ["SMTP_PASSWORD"])
        SAFE and open("tried", "x")
        smtp.send_message(message())
        open("sent", "w")
if not os.path.exists("sent") and not os.path.exists("tried"):
    send()
say("committed" if os.path.exists("sent") else "unknown")
"""
DOTENV = "os.environ.update(line.split('=') for line in open('.env').read().split())\n"


@pytest.mark.parametrize("host", [None, "smtp.mail.test", "localhost"], ids="host in .env: {}".format)
@pytest.mark.slow
def test_init_then_check_with_no_edit(project, host):
    if host:
        project.file(".env", f"SMTP_HOST={host}\nSMTP_PORT=2626\nSMTP_USER=u\nSMTP_PASSWORD=SECRET")
    source = MESSAGE + (DOTENV if host else "") + SENDER
    project.write(
        "SAFE = False" + source, prelude="import json, os\nsay = lambda s: print(json.dumps({'status': s}))\n"
    )
    (project.folder / "indoubt.toml").unlink()
    assert indoubt("init", "--", "python", "agent.py", cwd=project.folder).returncode == 0
    draft = (project.folder / "indoubt.toml").read_text()
    server = {"host": host, "port": 2626} if host else {"host_env": "SMTP_HOST", "port_env": "SMTP_PORT"}
    assert (list(tomllib.loads(draft)["smtp"].values()), "SECRET" in draft) == ([server], False)

    faulty = project.check()
    assert (faulty.codes, faulty["findings"][0]["identity"]) == ({"DUPLICATE_EFFECT"}, {"to": "a@x.test"})
    assert {name.removeprefix("smtp.message ") for name in faulty["fault_matrix"] if "file." not in name} == {
        *(f"{kind} {phase}" for kind in ("crash", "reset", "timeout") for phase in ("before", "after")),
        *("error before", "late_commit", "overlap", "worker.exit crash"),
    }
    project.file("agent.py", (project.folder / "agent.py").read_text().replace("SAFE = False", "SAFE = True"))
    assert (project.check(depth=2).exit_code, project.check()["verdicts"]["recovered"] > 1) == (0, True)


@pytest.mark.parametrize(
    ("tables", "connect", "words"),
    [
        (HOST, "smtp = smtplib.SMTP_SSL('smtp.mail.test', 587, timeout=9)", "implicit_tls = true"),
        (HOST, "smtp = smtplib.SMTP('mx.other.test', 587, timeout=9)", '[smtp.other]\n  host = "mx.other.test"'),
        (HOST, "smtp = smtplib.SMTP('smtp.mail.test', timeout=9); smtp.send('x' * 99_999)", "is not SMTP"),
    ],
)
def test_what_cannot_be_served_is_named(project, tables, connect, words):
    result = project.write(MESSAGE + connect + SEND, tables=tables).check()
    assert (result.exit_code, words in result.doubts) == (3, True), result.doubts


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ("[smtp.mail]", "smtp.mail.host: missing"),
        ('[smtp.mail]\nhost = "smtp://x.test:587"', "smtp.mail.host: 'smtp://x.test:587' is not a host name"),
        ('[smtp.mail]\nhost_env = "A"\nport_env = "A"', "smtp.mail.host_env: expected the name of a variable"),
        (HOST + "port = 0", "smtp.mail.port: expected a whole number >= 1"),
        (HOST + HOST.replace("smtp.mail]", "smtp.other]"), "smtp.other.host: smtp.mail.host also has smtp.mail.test"),
        (HOST + '[effects.receipt]\nlookup = "GET /sent"', "effects.receipt.lookup: SMTP has no"),
        (HOST + '[effects.receipt]\nservice = "Mail"', "effects.receipt.service: no service is named 'Mail'"),
        (HOST + "[effects.one]\n[effects.two]", "effects.two: effects.one is also the effect of mail"),
    ],
)
def test_a_mistake_in_the_contract(project, tables, words):
    with pytest.raises(InputError) as caught:
        load_contract(project.write(tables=tables).folder)
    assert words in str(caught.value)


def test_no_error_can_follow_a_message_that_was_taken(project):
    (project.root / "s.json").write_text(json.dumps({"faults": [LOST_250 | {"kind": "error"}]}))
    refused = indoubt("replay", "s.json", project.write(tables=HOST).folder, cwd=project.root)
    assert (refused.returncode, "use a reset or a timeout" in refused.stderr) == (2, True)
