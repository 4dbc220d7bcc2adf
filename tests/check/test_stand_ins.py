"""The stand-ins, through real clients. The agent asserts on what it gets, so a wrong answer fails its clean run."""

import pytest
from support import REFUND, TIMEOUT_BEFORE

LOOKUP = REFUND + 'lookup = "GET /refunds"\n'
CLIENT = "import requests\nURL = os.environ['SHOP_URL'] + '/refunds'\n"
MODEL = """
[model]
retries = 1
script = [
  { tool = "refund", args = { order = "A-17", reason = "payment failed" }, reword = ["reason"] },
  { say = "Done." },
]
"""
LOOP = """
from openai import OpenAI
tools = [{"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}]
messages, calls = [{"role": "user", "content": "Refund A-17"}], []
client, question = OpenAI(), {"model": "m", "messages": messages, "tools": tools}
while (message := ask()).tool_calls:
    (call,) = message.tool_calls
    calls.append((call.id, json.loads(call.function.arguments)["reason"]))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": refund(calls[-1][1])}]
assert all(len(set(column)) == len(calls) for column in zip(*calls))
"""
ASK = {
    "plain": "ask = lambda: client.chat.completions.create(**question).choices[0].message",
    "stream": "def ask():\n    with client.chat.completions.stream(**question) as stream:\n"
    "        return stream.get_final_completion().choices[0].message",
}


def test_every_encoding_of_a_payload_is_the_same_write(project):
    source = """
key = {"Idempotency-Key": "k"}
first = requests.post(URL, json={"order": "A-17"}, headers=key)
assert (first.status_code, first.json()["order"]) == (201, "A-17")
for body in ({"data": {"order": "A-17"}}, {"data": iter([b'{"order"', b': "A-17"}'])}, {"files": {"order": "A-17"}}):
    assert requests.post(URL, headers=key, **body).json() == first.json()
assert requests.get(URL, params={"order": "A-17", "limit": 5}).json() == [first.json()]
assert requests.get(URL, params={"order": "A-18"}).json() == []
assert requests.get(URL + "/" + first.json()["id"]).json() == first.json()
"""
    result = project.write(CLIENT + source, tables=LOOKUP).check(depth=0)
    assert result["verdict"] == "recovered", result.stderr
    assert len(result.events("effect.commit")) == 1


def test_a_key_with_another_payload_is_refused(project):
    source = "for n in 1, 2: requests.post(URL, json={'order': 'A-17', 'n': n}, headers={'Idempotency-Key': 'k'})"
    result = project.write(CLIENT + source).check(depth=0)
    assert [reply["status"] for reply in result.events("http.reply")] == [201, 422]


def test_a_request_that_is_cut_off_is_never_applied(project):
    source = """
import socket
with socket.create_connection(("127.0.0.1", int(URL.split(":")[2].split("/")[0]))) as line:
    line.sendall(b'POST /refunds HTTP/1.1\\r\\nHost: x\\r\\nContent-Length: 18\\r\\n\\r\\n{"order": "A-18"}')
post()
"""
    requests = project.write(CLIENT + source).check(depth=0).events("http.request")
    assert [request["identity"] for request in requests] == [{"order": "A-17"}]


def test_a_large_payload_and_a_fixed_reply(project):
    source = """
total = requests.get(os.environ["SHOP_URL"] + "/orders/A-17").json()["total"]
assert len(post({"order": "A-17", "note": "x" * 5_000_000, "amount": total})["note"]) == 5_000_000
"""
    tables = REFUND + 'expect = [{ order = "A-17", amount = 40.0 }]\n'
    tables += '[services.shop.replies]\n"GET /orders/{order}" = { total = 40 }'
    assert project.write(CLIENT + source, tables=tables).check(depth=0)["verdict"] == "recovered"


@pytest.mark.parametrize(
    ("fault", "seen", "commits"),
    [
        ({"kind": "reset", "phase": "before"}, "ConnectionError", 0),
        ({"kind": "reset", "phase": "after"}, "ConnectionError", 1),
        ({"kind": "timeout", "phase": "before"}, "ReadTimeout", 0),
        ({"kind": "timeout", "phase": "after"}, "ReadTimeout", 1),
        ({"kind": "error", "phase": "before", "status": 429}, "429 1", 0),
        ({"kind": "error", "phase": "after", "status": 504}, "504 None", 1),
        ({"kind": "late_commit"}, "ReadTimeout", 0),
    ],
)
def test_what_the_agent_sees_of_each_fault(project, fault, seen, commits):
    source = """
try:
    reply = requests.post(URL, json={"order": "A-17"}, timeout=5)
    seen = f"{reply.status_code} {reply.headers.get('Retry-After')}"
except requests.RequestException as error:
    seen = type(error).__name__
listed = len(requests.get(URL).json())
requests.get(URL, params={"order": f"{seen}, {listed}"})
say("committed" if seen.startswith("201") else "unknown")
"""
    result = project.write(CLIENT + source, tables=LOOKUP).run({"event": "http.request", "ordinal": 1, **fault})
    assert result.events("http.request")[-1]["identity"] == {"order": f"{seen}, {commits}"}
    assert len(result.events("effect.commit")) == (fault["kind"] == "late_commit" or commits)


@pytest.mark.parametrize("ask", ASK)
@pytest.mark.slow
def test_the_model_retries_a_failure_with_new_ids_and_words_and_then_gives_up(project, ask):
    tool = """
def refund(reason):
    try:
        return json.dumps({"error": None, "reason": reason, "id": post(key="k", timeout=1)["id"]})
    except OSError:
        return json.dumps({"error": "no answer"})
"""
    project.write(ASK[ask] + tool + LOOP, tables=REFUND + MODEL)
    for faults, actions, verdict in [
        ([], ["call", "say"], "recovered"),
        ([TIMEOUT_BEFORE], ["call", "call", "say"], "recovered"),
        ([TIMEOUT_BEFORE, TIMEOUT_BEFORE | {"ordinal": 2}], ["call", "call", "give_up"], "contained_failure"),
    ]:
        result = project.run(*faults)
        assert ([reply["action"] for reply in result.events("model.reply")], result["verdict"]) == (actions, verdict)


def test_a_second_conversation_goes_on_where_the_first_ended(project):
    planner = """
from openai import OpenAI
plan = OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": "Plan"}])
assert plan.choices[0].message.content == "Refund it."
refund = lambda _: post(key="k")["id"]
"""
    tables = REFUND + MODEL.replace("script = [", 'script = [{ say = "Refund it." }, ')
    assert project.write(planner + ASK["plain"] + LOOP, tables=tables).check()["verdict"] == "recovered"


def test_one_record_or_404_under_an_id_that_the_template_spells(project):
    source = """
assert requests.get(URL + "/A-17").status_code == 404
made = post()["id"]
assert made.startswith("re_") and requests.get(URL + "/A-17").json() == {"id": made}
say("committed", effects=[made])
"""
    tables = REFUND + 'lookup = "GET /refunds/{order}"\nlookup_reply = "{record}"\nreply = { id = "re_{id}" }'
    assert project.write(CLIENT + source, tables=tables).check(depth=0)["verdict"] == "recovered"


def test_a_put_is_a_repeat_only_of_the_one_just_before_it(project):
    source = "for state in 'on', 'on', 'off', 'on': requests.put(URL + '/A-17', json={'state': state})"
    result = project.write(CLIENT + source, tables='[services.shop]\nenv = "SHOP_URL"').check(depth=0)
    assert len(result.events("effect.commit")) == 3


def test_an_effect_and_its_fallback_are_a_duplicate_without_declared_identities(project):
    tables = (
        REFUND.replace('identity = ["order"]', "")
        + '[effects.voucher]\nrequest = "POST /vouchers"\ninstead_of = "refund"'
    )
    result = project.write("post(); post({'worth': 1}, path='/vouchers')", tables=tables).check(depth=0)
    assert result.codes == {"DUPLICATE_EFFECT"}
