"""Fixed hosts, with .test names that are never resolved."""

import subprocess

import pytest
from support import CRASH_AFTER, NO_NAMESPACES, REFUND, need, need_namespaces

HOST = REFUND.replace('env = "SHOP_URL"', 'host = "api.shop.test"')
URL = "https://api.shop.test/refunds"
BODY = "{'order': 'A-17'}"
PYTHON = {
    "requests": f"import requests; requests.post('{URL}', json={BODY}, timeout=30).raise_for_status()",
    "httpx": f"import httpx; httpx.post('{URL}', json={BODY}, trust_env=False).raise_for_status()",
    "httpx2": f"import asyncio, httpx2; asyncio.run(httpx2.AsyncClient().post('{URL}', json={BODY})).json()['id']",
    "urllib": f"urlopen('{URL}', b'order=A-17', 30)",
    "aiohttp": "import aiohttp, asyncio\nasync def main():\n"
    f"    async with aiohttp.request('POST', '{URL}', json={BODY}, raise_for_status=True): pass\nasyncio.run(main())",
}


@pytest.fixture(autouse=True)
def _namespaces():
    need_namespaces()


@pytest.mark.parametrize("prefix", [[], NO_NAMESPACES], ids=["namespace", "no namespaces"])
@pytest.mark.parametrize("client", PYTHON)
@pytest.mark.slow
def test_python_clients(project, client, prefix):
    result = project.write(PYTHON[client], tables=HOST).run({**CRASH_AFTER, "kind": "timeout"}, prefix=prefix)
    assert result.codes == {"DUPLICATE_EFFECT"}, result.doubts + result.stderr
    assert [hangup["by"] for hangup in result.events("connection.end")] == ["client"]


@pytest.mark.parametrize(
    "command",
    [
        ["curl", "-sSf", "-d", "order=A-17", URL],
        ["curl", "-sSf", "-d", "order=A-17", URL.replace("https", "http")],
        ["node", "-e", f"fetch('{URL}', {{method: 'POST', body: JSON.stringify({BODY})}}).then(reply => reply.json())"],
    ],
)
def test_other_programs(system, command):
    need(command[0])
    assert system.write(command=command, tables=HOST).run(CRASH_AFTER).codes == {"DUPLICATE_EFFECT"}


def test_a_resolver_that_checks_who_answered(system):
    script = """
        const post = ([host]) => require("http").request({host, path: "/refunds", method: "POST"}).end("order=A-17");
        new (require("dns").promises.Resolver)({timeout: 500, tries: 1}).resolve4("api.shop.test").then(post);
    """
    result = system.write(command=[need("node"), "-e", script], tables=HOST).check(depth=0)
    assert (result["verdict"], len(result.events("effect.commit"))) == ("recovered", 1), result.doubts + result.stderr


def test_java_trusts_the_stand_in(project):
    source = f"""
        public class Agent {{ public static void main(String[] words) throws Exception {{
            var connection = java.net.URI.create("{URL}").toURL().openConnection();
            connection.setDoOutput(true);
            connection.getOutputStream().write("order=A-17".getBytes());
            connection.getInputStream().close();
        }} }}
    """
    project.write(command=["java", "-cp", ".", "Agent"], tables=HOST).file("Agent.java", source)
    subprocess.run([need("javac"), "Agent.java"], cwd=project.folder, check=True)
    assert project.check(depth=0)["verdict"] == "recovered"


STRIPE = """
[services.stripe]
host = "api.stripe.test"

[effects.refund]
request = "POST /v1/refunds"
identity = ["metadata.order"]
key_header = "Idempotency-Key"
lookup = "GET /v1/refunds"
reply = { id = "{id}", object = "refund", metadata = "{metadata}", description = "For {metadata.order}" }
lookup_reply = { object = "list", data = "{records}", has_more = false }
"""


@pytest.mark.parametrize("words", [[], ["--cold"]])
@pytest.mark.slow
def test_stripes_sdk(project, words):
    source = """
        import stripe
        stripe.api_key, stripe.api_base = "stand-in", "https://api.stripe.test"
        refund = stripe.Refund.create(charge="ch_1", amount=500, metadata={"order": "A-17"})
        assert isinstance(refund, stripe.Refund) and refund.description == "For A-17"
        assert stripe.Refund.list(charge="ch_1", limit=9).data[-1].metadata["order"] == "A-17"
    """
    project.write(source, tables=STRIPE)
    # The SDK's own key covers its own retries, and not a restart.
    assert project.run({**CRASH_AFTER, "kind": "reset"}, words=words)["verdict"] == "recovered"
    (finding,) = project.run(CRASH_AFTER, words=words)["findings"]
    assert finding["identity"] == {"metadata.order": "A-17"}


def test_slacks_sdk(project):
    source = """
        from slack_sdk import WebClient
        reply = WebClient("stand-in", base_url="https://slack.test/api/").chat_postMessage(channel="C1", text="Hi")
        assert reply["message"]["text"] == "Hi"
    """
    tables = '[services.slack]\nhost = "slack.test"\n[effects.message]\nrequest = "POST /api/chat.postMessage"\n'
    tables += 'reply = { ok = true, ts = "{id}", message = { text = "{text}" } }'
    assert project.write(source, tables=tables).check().codes == {"DUPLICATE_EFFECT"}


CHANGES = """
[services.shop]
env = "SHOP_URL"
replies = { "GET /orders/{order}" = { state = "open", total = 40 } }

[effects.close]
request = "PATCH /orders/{order}"
identity = ["order"]

[effects.cancel]
request = "DELETE /plans/{plan}"
identity = ["plan"]
"""


@pytest.mark.parametrize(
    ("on_404", "codes"), [("say('committed')", set()), ("say('failed')", {"HIDDEN_COMMITTED_WORK"})]
)
def test_updates_and_deletes_are_effects_that_reads_then_show(project, on_404, codes):
    source = f"""
        import requests
        order, plan = (os.environ["SHOP_URL"] + path for path in ("/orders/A-17", "/plans/P-1"))
        if requests.get(order).json() == {{"state": "open", "total": 40}}:
            requests.patch(order, json={{"state": "closed"}}).raise_for_status()
        assert requests.get(order).json()["state"] == "closed"
        {on_404} if requests.delete(plan).status_code == 404 else say("committed")
        assert requests.get(plan).status_code == 404
    """
    result = project.write(source, tables=CHANGES).run(
        *({**CRASH_AFTER, "effect": name} for name in ("close", "cancel"))
    )
    assert (result.codes, len(result.events("effect.commit"))) == (codes, 2)
