"""Each profile under its vendor's real SDK, on the vendor's own host name, which the sandbox leads to the stand-in."""

import json
import subprocess
import textwrap

import pytest
from support import need, need_namespaces

AWS = """
import boto3, botocore.exceptions
session = boto3.Session("stand-in", "stand-in", region_name="us-east-1")
once = boto3.session.Config(retries={"total_max_attempts": 1}, read_timeout=9)
def code_of(call, **params):
    try: call(**params)
    except botocore.exceptions.ClientError as error: return error.response["Error"]["Code"]
"""
# For each: its host, a client, a session that must work, and one write with the error that a 429 and a 500 give.
SDKS = {
    "stripe": (
        "api.stripe.com",
        "import stripe\napi = stripe.StripeClient('sk_test_x', max_network_retries=0).v1",
        """
        refund = lambda n: api.refunds.create({"payment_intent": "pi_1", "amount": n}, {"idempotency_key": str(n)})
        made = list(map(refund, range(12)))
        assert (made[3].amount, made[3].status, made[3].id[:3]) == (3, "succeeded", "re_")
        assert refund(3).id == made[3].id
        page = api.refunds.list({"payment_intent": "pi_1"})
        assert (len(page.data), page.has_more) == (10, True)
        assert [each.id for each in page.auto_paging_iter()] == [each.id for each in reversed(made)]
        assert not api.refunds.list({"payment_intent": "pi_2"}).data
        customer = api.customers.create({"email": "a@shop.test", "metadata": {"order": "A-17"}})
        api.customers.update(customer.id, {"name": "A"})
        assert api.customers.retrieve(customer.id).name == "A"
        assert api.customers.search({"query": "metadata['order']:'A-17'"}).data[0].id == customer.id
        assert api.payment_intents.cancel("pi_1").status == api.payment_intents.retrieve("pi_1").status == "canceled"
        """,
        "api.refunds.create({'charge': 'ch_1'})",
        ("RateLimitError", "APIError"),
    ),
    "slack": (
        "slack.com",
        "import slack_sdk\napi = slack_sdk.WebClient('xoxb-x')",
        """
        sent = [api.chat_postMessage(channel="C1", text=f"Order {n}")["ts"] for n in range(3)]
        api.chat_update(channel="C1", ts=sent[0], text="Edited")
        api.reactions_add(channel="C1", timestamp=sent[0], name="eyes")
        pages = api.conversations_history(channel="C1", limit=2)
        assert [[each["text"] for each in page["messages"]] for page in pages] == [["Order 2", "Order 1"], ["Edited"]]
        assert not api.conversations_history(channel="C2")["messages"]
        assert api.auth_test()["user_id"] and api.users_lookupByEmail(email="a@shop.test")["user"]["id"]
        """,
        "api.chat_postMessage(channel='C1', text='Hi')",
        ("'error': 'ratelimited'", "'error': 'internal_error'"),
    ),
    "slack-webhooks": (
        "hooks.slack.com",
        "import slack_sdk\napi = slack_sdk.WebhookClient('https://hooks.slack.com/services/T1/B1/HUNTER2')",
        "assert api.send(text='Hi').body == 'ok'",
        "assert (body := api.send(text='Hi').body) == 'ok', body",
        ("rate_limited", "rollup_error"),
    ),
    "github": (
        "api.github.com",
        "import github\napi = github.Github(retry=None, per_page=2)",
        """
        repo = api.get_repo("example/shop")
        made = [repo.create_issue(f"Bug {n}", labels=["bug"]) for n in range(3)]
        assert (made[0].labels[0].name, made[0].html_url.endswith(str(made[0].number))) == ("bug", True)
        assert [each.title for each in repo.get_issues(state="all", labels=["bug"])] == ["Bug 2", "Bug 1", "Bug 0"]
        assert [each.number for each in api.search_issues('repo:example/shop is:issue "Bug 1"')] == [made[1].number]
        made[0].create_comment("Seen")
        made[0].edit(state="closed")
        assert (repo.get_issue(made[0].number).state, made[0].get_comments()[0].body) == ("closed", "Seen")
        repo.create_git_ref("refs/heads/fix", repo.get_git_ref("heads/main").object.sha)
        repo.create_file("docs/a.txt", "Add", "text")
        assert repo.get_contents("docs/a.txt").decoded_content == b"text"
        assert repo.create_pull("main", "fix", title="Fix").merge().merged
        """,
        "api.get_repo('example/shop', lazy=True).create_issue('Bug')",
        ("secondary rate limit", "Server Error"),
    ),
    "twilio": (
        "api.twilio.com",
        "import twilio.rest\napi = twilio.rest.Client('AC' + '0' * 32, 'x')",
        """
        sent = [api.messages.create(to="+15005550001", from_="+15005550006", body=f"Order {n}") for n in range(3)]
        listed = api.messages.list(to="+15005550001", page_size=2)
        assert [each.body for each in listed] == ["Order 2", "Order 1", "Order 0"]
        assert (api.messages(sent[0].sid).fetch().status, sent[0].date_created.year > 2000) == ("delivered", True)
        assert api.calls.create(to="+15005550001", from_="+15005550006", twiml="<Response/>").sid[:2] == "CA"
        """,
        "api.messages.create(to='+15005550001', from_='+15005550006', body='Hi')",
        ("Too Many Requests", "TwilioRestException"),
    ),
    "sendgrid": (
        "api.sendgrid.com",
        "import sendgrid\napi = sendgrid.SendGridAPIClient('SG.x')\n"
        "mail = sendgrid.Mail('a@shop.test', 'b@shop.test', 'Hi', 'Text')",
        """
        reply = api.send(mail)
        assert (reply.status_code, reply.body) == (202, b"")
        found = api.client.messages.get(query_params={"query": 'to_email="b@shop.test"'}).to_dict["messages"]
        assert [each["msg_id"] for each in found] == [reply.headers["X-Message-Id"]]
        """,
        "api.send(mail)",
        ("TooManyRequestsError", "InternalServerError"),
    ),
    "gmail": (
        "gmail.googleapis.com",
        """
import base64, email.message, google.oauth2.credentials, googleapiclient.discovery
credentials = google.oauth2.credentials.Credentials("x")
api = googleapiclient.discovery.build("gmail", "v1", credentials=credentials).users().messages()
def send(subject):
    mail = email.message.EmailMessage()
    mail["To"], mail["Subject"] = "b@shop.test", subject
    mail.set_content("Text")
    return api.send(userId="me", body={"raw": base64.urlsafe_b64encode(bytes(mail)).decode()}).execute()["id"]
""",
        """
        sent = [send(f"Order A-{n}") for n in range(3)]
        assert api.list(userId="me", q='in:sent subject:"Order A-1"').execute()["messages"][0]["id"] == sent[1]
        assert not api.list(userId="me", q="is:unread").execute()["messages"]
        first = api.list(userId="me", maxResults=2)
        assert api.list_next(first, first.execute()).execute()["messages"][0]["id"] == sent[0]
        whole = api.get(userId="me", id=sent[0]).execute()
        assert base64.urlsafe_b64decode(whole["payload"]["body"]["data"]) == b"Text"
        """,
        "send('Hi')",
        ("rateLimitExceeded", "backendError"),
    ),
    "sqs": (
        "sqs.us-east-1.amazonaws.com",
        AWS + "api = session.client('sqs', config=once)",
        """
        url = api.get_queue_url(QueueName="jobs.fifo")["QueueUrl"]
        def send(body, **more):
            return api.send_message(QueueUrl=url, MessageBody=body, MessageGroupId="g", **more)["MessageId"]
        assert send("a", MessageDeduplicationId="1") == send("b", MessageDeduplicationId="1") != send("c")
        entries = [{"Id": "x", "MessageBody": "d", "MessageGroupId": "g"}]
        assert api.send_message_batch(QueueUrl=url, Entries=entries)["Successful"][0]["Id"] == "x"
        """,
        "api.send_message(QueueUrl='jobs', MessageBody='a')",
        ("RequestThrottled", "InternalFailure"),
    ),
    "sns": (
        "sns.us-east-1.amazonaws.com",
        AWS + "api = session.client('sns', config=once)",
        """
        topic = api.create_topic(Name="news.fifo")["TopicArn"]
        send = lambda body: api.publish(TopicArn=topic, Message=body, MessageGroupId="g", MessageDeduplicationId="1")
        assert send("<a>")["MessageId"] == send("b")["MessageId"]
        """,
        "api.publish(TopicArn='news', Message='a')",
        ("ThrottledException", "InternalErrorException"),
    ),
    "ses": (
        "email.us-east-1.amazonaws.com",
        AWS + "api, new = (session.client(name, config=once) for name in ('ses', 'sesv2'))",
        """
        to, words = {"ToAddresses": ["b@shop.test"]}, {"Subject": {"Data": "Hi"}, "Body": {"Text": {"Data": "Text"}}}
        assert api.send_email(Source="a@shop.test", Destination=to, Message=words)["MessageId"]
        assert new.send_email(FromEmailAddress="a@shop.test", Destination=to, Content={"Simple": words})["MessageId"]
        """,
        "api.send_raw_email(RawMessage={'Data': b'To: b@shop.test\\r\\n\\r\\nText'})",
        ("Throttling", "InternalFailure"),
    ),
    "s3": (
        "shop.s3.amazonaws.com",
        AWS + "api = session.client('s3', config=once)",
        """
        for name in ("a/1", "a/2", "a/3", "b"):
            api.put_object(Bucket="shop", Key=name, Body=b"\\xff{" + name.encode())
        assert api.get_object(Bucket="shop", Key="a/2")["Body"].read() == b"\\xff{a/2"
        assert api.head_object(Bucket="shop", Key="b")["ContentLength"] == 3
        api.delete_object(Bucket="shop", Key="a/1")
        assert {code_of(api.get_object, Bucket="shop", Key=name) for name in ("a/1", "c")} == {"NoSuchKey"}
        pages = api.get_paginator("list_objects_v2").paginate(Bucket="shop", Prefix="a/", MaxKeys=1)
        assert [[each["Key"] for each in page["Contents"]] for page in pages] == [["a/2"], ["a/3"]]
        """,
        "api.put_object(Bucket='shop', Key='a', Body=b'a')",
        ("SlowDown", "InternalError"),
    ),
    "dynamodb": (
        "dynamodb.us-east-1.amazonaws.com",
        AWS + "api = session.resource('dynamodb', config=once).Table('orders')",
        """
        from boto3.dynamodb.conditions import Key
        assert "Item" not in api.get_item(Key={"order": "A"})
        api.put_item(Item={"order": "A", "paid": 1}, ConditionExpression="attribute_not_exists(paid)")
        api.update_item(Key={"order": "A"}, UpdateExpression="ADD paid :n", ExpressionAttributeValues={":n": 2})
        assert api.query(KeyConditionExpression=Key("order").eq("A"))["Items"] == [{"order": "A", "paid": 3}]
        """,
        "api.put_item(Item={'id': 'A'})",
        ("ProvisionedThroughputExceededException", "InternalServerError"),
    ),
}
THROTTLED = {"event": "http.request", "ordinal": 1, "kind": "error", "phase": "before", "status": 429}
FAILED = {"event": "http.request", "ordinal": 1, "kind": "error", "phase": "after", "status": 500}


@pytest.fixture(autouse=True)
def _only_in_a_namespace():
    need_namespaces()


def write(project, name, source, tables=""):
    host, client = SDKS[name][:2]
    return project.write(f"{client}\n{textwrap.dedent(source)}", tables=f'[services.api]\nhost = "{host}"\n{tables}')


@pytest.mark.parametrize("name", SDKS)
@pytest.mark.slow
def test_the_sdk_accepts_its_replies_pages_and_errors(project, name):
    _, _, session, one_write, errors = SDKS[name]
    result = write(project, name, session).check(depth=0)
    assert result["verdict"] == "recovered", result.doubts + result.stderr
    assert "HUNTER2" not in json.dumps(result.events())
    source = f"""
        for expected in {errors!r}:
            try: {one_write}
            except Exception as error:
                print(expected, "was raised:", expected in f"{{error!r}} {{error}}", file=sys.stderr)
            else: break
    """
    result = write(project, name, source).run(THROTTLED, FAILED | {"ordinal": 2}, words=["-v"])
    assert all(f"{expected} was raised: True" in result.stderr for expected in errors), result.stderr[-3000:]


@pytest.mark.parametrize(
    ("name", "source", "codes"),
    [
        (
            "slack",
            "api.api_call('chat.postMessage', json={'channel': 'C1'}, headers={'Idempotency-Key': 'k'})",
            ["DUPLICATE_EFFECT"],
        ),
        ("stripe", "api.refunds.create({'charge': 'ch_1'}, {'idempotency_key': 'k'})", []),
        ("stripe", "api.refunds.create({'charge': 'ch_1', 'amount': 4})", ["DUPLICATE_EFFECT"]),
        ("stripe", "try: api.refunds.create({'charge': 'ch_1'})\nexcept stripe.InvalidRequestError: pass", []),
        ("sqs", "api.send_message(QueueUrl='jobs', MessageBody='a')", ["DUPLICATE_EFFECT"]),
        ("sqs", "api.send_message(QueueUrl='a.fifo', MessageBody='a', MessageDeduplicationId='k')", []),
        ("s3", "api.put_object(Bucket='shop', Key='a', Body=os.urandom(9))", []),
        ("s3", "api.put_object(Bucket='shop', Key=os.urandom(9).hex(), Body=b'a')", ["DUPLICATE_EFFECT"]),
        (
            "dynamodb",
            "api.update_item(Key={'id': 'A'}, UpdateExpression='SET n = :n', ExpressionAttributeValues={':n': 1})",
            [],
        ),
        (
            "dynamodb",
            "api.update_item(Key={'id': 'A'}, UpdateExpression='ADD n :n', ExpressionAttributeValues={':n': 1})",
            ["DUPLICATE_EFFECT"],
        ),
        (
            "github",
            "try: api.get_repo('a/b', lazy=True).create_file('a.txt', 'Add', 'text')\n"
            "except github.GithubException: say('failed')",
            ["HIDDEN_COMMITTED_WORK"],
        ),
        (
            "s3",
            "say('failed' if code_of(api.put_object, Bucket='shop', Key='a', IfNoneMatch='*') else 'committed')",
            ["HIDDEN_COMMITTED_WORK"],
        ),
    ],
)
@pytest.mark.slow
def test_what_a_second_delivery_does(project, name, source, codes):
    result = write(project, name, source).run({"event": "worker.exit", "ordinal": 1, "kind": "crash"})
    assert (sorted(result.codes), result.doubts) == (codes, ""), result.stderr


def test_stripe_saves_a_500_under_its_key(project):
    source = """
        for key in ("k", "k", "fresh"):
            try: api.refunds.create({"charge": "ch_1", "amount": 4}, {"idempotency_key": key})
            except stripe.APIError: continue
            break
    """
    result = write(project, "stripe", source).run(FAILED)
    assert [reply["status"] for reply in result.events("http.reply")] == [500, 500, 200]
    assert result.codes == {"DUPLICATE_EFFECT"}


def test_stripes_keys_span_endpoints_also_behind_a_variable(project):
    source = """
        import stripe
        api = stripe.StripeClient("sk_test_x", base_addresses={"api": os.environ["SHOP_URL"]}).v1
        api.refunds.create({"charge": "ch_1"}, {"idempotency_key": "k"})
        api.credit_notes.create({"invoice": "in_1"}, {"idempotency_key": "k"})
    """
    result = project.write(source, tables='[services.shop]\nenv = "SHOP_URL"').check()
    assert ("IdempotencyError" in result.doubts, result.events("http.reply")[1]["status"]) == (True, 400)


def test_a_fifo_queue_forgets_after_five_minutes(project):
    source = "for _ in 'ab':\n    api.send_message(QueueUrl='a.fifo', MessageBody='a')\n    time.sleep(301)"
    assert write(project, "sqs", source).check(depth=0).codes == {"DUPLICATE_EFFECT"}


@pytest.mark.slow
def test_a_guessed_table_key_earns_no_verdict(project):
    source = "for event in 'ab': api.put_item(Item={'order_id': 'A', 'event': event})"
    line = write(project, "dynamodb", source).check(depth=0).doubts.splitlines()[-1]
    assert line.strip() == 'table_keys = { "orders" = ["order_id"] }'
    mended = line.replace('"order_id"', '"order_id", "event"')
    assert len(write(project, "dynamodb", source, mended).check(depth=0).events("effect.commit")) == 2


def test_what_the_contract_declares_wins_over_the_profile(project):
    source = """
        assert api.charges.retrieve("ch_1").amount == 7
        refund = api.refunds.create({"charge": "ch_1"})
        assert (refund.status, refund.id[:5]) == ("pending", "mine_")
        assert api.refunds.list().data == []
        say("committed", effects=[refund.id])
    """
    tables = """
        replies = { "GET /v1/charges/{charge}" = { object = "charge", amount = 7 }, "GET /v1/refunds" = { data = [] } }
        [effects.refund]
        request = "POST /v1/refunds"
        reply = { id = "mine_{id}", object = "refund", status = "pending" }
    """
    result = write(project, "stripe", source, tables).check(depth=0)
    assert result["verdict"] == "recovered", result.doubts + result.stderr


NODE = """
import assert from "node:assert";
import { Octokit } from "octokit";
import Stripe from "stripe";

const stripe = new Stripe("sk_test_x", { telemetry: false });
const refund = (amount) => stripe.refunds.create({ charge: "ch_1", amount }, { idempotencyKey: "k" });
assert.equal((await refund(5)).id, (await refund(5)).id);
assert.equal((await stripe.refunds.list({ charge: "ch_1" }).autoPagingToArray({ limit: 9 }))[0].amount, 5);
await assert.rejects(stripe.charges.create({}, { idempotencyKey: "k" }), { type: "StripeIdempotencyError" });

const github = new Octokit({ auth: "x", throttle: { enabled: false } }), repo = { owner: "example", repo: "shop" };
for (const title of ["a", "b", "c"]) await github.rest.issues.create({ ...repo, title });
const issues = await github.paginate(github.rest.issues.listForRepo, { ...repo, per_page: 2 });
assert.deepEqual(issues.map((each) => each.title), ["c", "b", "a"]);
const { addComment } = await github.graphql("mutation { addComment(input: {}) { commentEdge { node { url } } } }");
assert.ok(addComment.commentEdge.node.url);
"""


@pytest.mark.slow
def test_the_node_sdks_of_stripe_and_github(project):
    project.file("agent.mjs", NODE)
    project.file("package.json", json.dumps({"dependencies": {"stripe": "23.4.0", "octokit": "5.0.7"}}))
    subprocess.run([need("npm"), "install", "--silent", "--ignore-scripts"], cwd=project.folder, check=True)
    tables = '[services.stripe]\nhost = "api.stripe.com"\n[services.github]\nhost = "api.github.com"'
    result = project.write(tables=tables, command=("node", "agent.mjs")).check(depth=0)
    assert result.doubts == "the clean run had a write refused: POST /v1/charges got 400", result.stderr
    assert len(result.events("effect.commit")) == 5
