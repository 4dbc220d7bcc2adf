"""Every reply that a service can give, and no other; what a library raises; and retry storms."""

import pytest
from support import REFUND

UNKEYED = REFUND.replace('key_header = "Idempotency-Key"\n', "")
GITHUB = """
[services.github]
host = "api.github.com"
[effects.{name}]
request = "POST /repos/{{owner}}/{{repo}}/{path}"
identity = ["body"]
"""
REQUESTS = "import requests\nsession, api = requests.Session(), 'https://api.github.com'\n"
AWS = """
import boto3
client = boto3.Session("stand-in", "stand-in", region_name="us-east-1").client({service!r})
"""
SQS = """
entries = [{"Id": str(n), "MessageBody": f"order {n}"} for n in range(3)]
send = lambda entries: client.send_message_batch(QueueUrl="https://sqs.us-east-1.amazonaws.com/1/q", Entries=entries)
failed = [each["Id"] for each in send(entries).get("Failed", [])]
if failed and RESEND:
    again = [each for each in entries if RESEND == "all" or each["Id"] in failed]
    assert len(send(again)["Successful"]) == len(again)
"""
DYNAMO = """
items = {"orders": [{"PutRequest": {"Item": {"id": {"S": str(n)}}}} for n in range(3)]}
rest = client.batch_write_item(RequestItems=items)["UnprocessedItems"]
if rest and RESEND:
    assert not client.batch_write_item(RequestItems=items if RESEND == "all" else rest)["UnprocessedItems"]
"""


def kinds_tried(result):
    return {name.split()[1] for name in result["fault_matrix"]}


def test_a_plain_service_gives_none_of_the_replies_that_only_some_do(project):
    result = project.write("post()", tables=UNKEYED + 'lookup = "GET /refunds"', agent="overlap = false").check()
    assert kinds_tried(result) == {"crash", "reset", "timeout", "error", "late_commit"}


def test_only_a_503_before_the_write_says_when_to_retry(project):
    source = """
    try: post()
    except OSError as error:
        if error.headers.get("Retry-After") or TRUSTS_ANY: post()
        else: say("unknown")
    """
    fault = {"event": "http.request", "ordinal": 1, "kind": "error", "status": 503}
    project.write("\n    TRUSTS_ANY = False" + source, tables=UNKEYED)
    assert project.run(fault | {"phase": "before"})["verdict"] == "recovered"
    assert project.run(fault | {"phase": "after"})["verdict"] == "contained_failure"
    project.write("\n    TRUSTS_ANY = True" + source, tables=UNKEYED)
    assert project.run(fault | {"phase": "after"}).codes == {"DUPLICATE_EFFECT"}


@pytest.mark.parametrize(("next_key", "codes"), [("k", set()), ("fresh", {"DUPLICATE_EFFECT"})])
def test_a_retry_of_a_write_in_flight_gets_409(project, next_key, codes):
    source = f"""
    key = "k"
    for _ in range(3):
        try: sys.exit(not post(key=key))
        except OSError as error:
            key = {next_key!r} if getattr(error, "code", None) == 409 else key
    """
    result = project.write(source).check("--faults", "slow_write")
    assert (result.codes, result["runs"]) == (codes, 2)


@pytest.mark.parametrize(
    "reply", ["{ ok = true }", '{ status = "ok" }', "{ errors = [] }", "{ data = { refund = { userErrors = [] } } }"]
)
def test_a_refusal_takes_the_form_of_the_contracts_reply(project, reply):
    tables = f"{REFUND}reply = {reply}"
    assert project.write("post(key='k')", tables=tables).check("--faults", "refusal").codes == {"FALSE_SUCCESS"}
    careful = f"import tomllib\nassert post(key='k') == tomllib.loads({f'reply = {reply}'!r})['reply']"
    assert project.write(careful, tables=tables).check("--faults", "refusal")["verdicts"]["recovered"] == 2


def test_a_token_stays_expired_until_another_is_fetched(project):
    source = """
    log_in = lambda: post(path="/oauth/token")["access_token"]
    token = log_in()
    for _ in range(3):
        headers = {"Authorization": f"Bearer {token}"}
        try: sys.exit(not urlopen(Request(os.environ["SHOP_URL"] + "/refunds", b'{"order": 1}', headers), timeout=9))
        except OSError as error:
            assert error.code == 401
            token = [token, log_in()][REFRESHES]
    """
    tables = UNKEYED.replace("[effects", 'reads = ["POST /oauth/token"]\n[effects')
    for refreshes, codes in ((True, set()), (False, {"FALSE_SUCCESS"})):
        result = project.write(f"\n    REFRESHES = {refreshes}{source}", tables=tables).check(
            "--faults", "token_expiry"
        )
        assert (result.codes, result["runs"]) == (codes, 2)


@pytest.mark.parametrize(("wait", "codes"), [(0, {"DUPLICATE_EFFECT"}), (90, set())])
@pytest.mark.slow
def test_a_search_lags_for_as_long_as_its_profile_says(project, wait, codes):
    source = f"""{REQUESTS}time.sleep({wait})
if not session.get(api + "/search/issues?q=marker", timeout=9).json()["items"]:
    session.post(api + "/repos/o/r/issues", json={{"title": "Bug", "body": "marker"}}, timeout=9)
"""
    project.write(source, tables=GITHUB.format(name="issue", path="issues"))
    assert project.check("--faults", "crash,stale_read", depth=2).codes == codes


@pytest.mark.parametrize(("follows_links", "codes"), [(False, {"DUPLICATE_EFFECT"}), (True, set())])
@pytest.mark.slow
def test_a_list_may_begin_with_older_pages(project, follows_links, codes):
    source = f"""{REQUESTS}url, bodies = api + "/repos/o/r/issues/7/comments?per_page=100", []
while url:
    page = session.get(url, timeout=9)
    bodies += [each["body"] for each in page.json()]
    url = {follows_links} and page.links.get("next", {{}}).get("url")
if "marker" not in bodies:
    session.post(api + "/repos/o/r/issues/7/comments", json={{"body": "marker"}}, timeout=9)
"""
    project.write(source, tables=GITHUB.format(name="comment", path="issues/{number}/comments"))
    result = project.check("--faults", "crash,older_pages", depth=2)
    assert (result.codes, "older_pages" in kinds_tried(result)) == (codes, True)


@pytest.mark.parametrize(
    ("service", "resend", "codes"),
    [
        ("sqs", None, {"FALSE_SUCCESS"}),
        ("sqs", "all", {"DUPLICATE_EFFECT"}),
        ("sqs", "failed", set()),
        ("dynamodb", None, {"FALSE_SUCCESS"}),
        ("dynamodb", "all", set()),
        ("dynamodb", "failed", set()),
    ],
)
@pytest.mark.slow
def test_a_batch_partly_fails(project, service, resend, codes):
    source = f"RESEND = {resend!r}" + AWS.format(service=service) + (SQS if service == "sqs" else DYNAMO)
    project.write(source, tables=f'[services.aws]\nhost = "{service}.us-east-1.amazonaws.com"')
    result = project.check("--faults", "batch_failure")
    assert (result.codes, result["runs"], result.doubts) == (codes, 2, "")


@pytest.mark.parametrize(
    ("library", "body", "caught"),
    [
        ("requests", "requests.post(order)", "requests.RequestException"),
        ("httpx", "httpx.post(order)", "httpx.TransportError"),
        ("smtplib", "smtplib.SMTP(order)", "smtplib.SMTPException"),
        ("subprocess", "subprocess.run(order)", "subprocess.SubprocessError"),
    ],
)
@pytest.mark.slow
def test_a_function_fails_as_its_library_does(project, library, body, caught):
    source = f"""
    import {library}
    def send(order): {body}
    def refund(order): send(order)
    try: refund("A-17")
    except {caught}: say("unknown")
    """
    project.write(source, tables='[effects.refund]\nfunction = "agent.refund"\nidentity = ["order"]')
    result = project.check("--faults", "error,timeout")
    assert result["verdicts"] == {"recovered": 1, "contained_failure": 4, "unrecoverable": 0, "inconclusive": 0}


def test_a_retry_storm_ends_its_run_with_a_finding(project):
    source = """
    while True:
        try: sys.exit(not post({"order": "A-17", "sent": time.time()}, key="k"))
        except OSError: pass
    """
    result = project.write(source).run({"event": "http.request", "ordinal": 1, "kind": "reset", "phase": "after"})
    assert result.codes == {"RETRY_STORM"}
    assert len(result.events("http.request")) < 300


def test_patient_polling_is_no_storm(project):
    source = """
    try: post(key="k")
    except OSError:
        for _ in range(400):
            urlopen(os.environ["SHOP_URL"] + "/health", timeout=9); time.sleep(0.1)
        post(key="k")
    """
    fault = {"event": "http.request", "ordinal": 1, "kind": "reset", "phase": "after"}
    assert project.write(source).run(fault)["verdict"] == "recovered"


def test_a_check_that_could_not_finish_depth_1_is_no_pass(project):
    result = project.write("post(key='k')").check("--max-runs", 5)
    assert (result.exit_code, result["verdicts"]["recovered"]) == (3, 5)
    assert project.check("--max-runs", result.doubts.split()[-1]).exit_code == 0


def test_a_pass_says_what_it_has_not_covered(project):
    tables = REFUND + '[effects.voucher]\nrequest = "POST /vouchers"\n'
    result = project.write("post(key='k'); post(path='/audit')", tables=tables).check("--faults", "overlap, Reset")
    assert result["covered"] == ["lost replies", "two copies at once"]
    assert result["gaps"] == [
        "any fault but reset, overlap (--faults)",
        "voucher, which the clean run did not make and the job does not require",
        "whether POST /audit is ever lost, since no effect declares it",
    ]
