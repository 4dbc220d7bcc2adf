"""Each official SDK, with strict validation of every reply and stream event against its own types."""

import pytest
from support import REFUND

SCRIPT = """
[model]
script = [
  { parallel = [{ tool = "refund", args = { order = "A-17" } }, { tool = "refund", args = { order = "A-18" } }] },
  { output = { refunded = 2 } },
]
"""
COMMON = """
import anthropic, openai, pydantic
class Answer(pydantic.BaseModel):
    refunded: int
schema = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
refund = lambda args: post(args, key=args["order"])["id"]
messages = [{"role": "user", "content": "Refund both"}]
def streamed(manager, final):
    with manager as stream:
        list(stream)
        return getattr(stream, final)()
"""
AGENTS = {
    "chat": """
api = openai.OpenAI(_strict_response_validation=True).chat.completions
tools = [{"type": "function", "function": {"name": "refund", "parameters": schema, "strict": True}}]
def ask():
    options = dict(model="m", messages=messages, tools=tools, response_format=Answer)
    reply = streamed(api.stream(**options), "get_final_completion") if STREAM else api.parse(**options)
    return reply.choices[0].message
messages.append(first := ask())
for call in first.tool_calls:
    messages.append({"role": "tool", "tool_call_id": call.id, "content": refund(json.loads(call.function.arguments))})
assert ask().parsed == Answer(refunded=2)
""",
    "responses": """
api = openai.OpenAI(_strict_response_validation=True).responses
def ask(**options):
    options |= dict(model="m", tools=[{"type": "function", "name": "refund", "parameters": schema}], text_format=Answer)
    return streamed(api.stream(**options), "get_final_response") if STREAM else api.parse(**options)
first = ask(input=messages)
results = [
    {"type": "function_call_output", "call_id": call.call_id, "output": refund(json.loads(call.arguments))}
    for call in first.output
]
assert ask(input=results, previous_response_id=first.id).output_parsed == Answer(refunded=2)
""",
    "messages": """
api = anthropic.Anthropic(_strict_response_validation=True).messages
def ask():
    tools = [{"name": "refund", "input_schema": schema}]
    options = dict(model="m", max_tokens=99, messages=messages, tools=tools, output_format=Answer)
    return streamed(api.stream(**options), "get_final_message") if STREAM else api.parse(**options)
first = ask()
results = [{"type": "tool_result", "tool_use_id": use.id, "content": refund(use.input)} for use in first.content]
messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
assert ask().parsed_output == Answer(refunded=2)
""",
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", AGENTS)
@pytest.mark.slow
def test_parallel_calls_and_structured_output(project, dialect, stream):
    project.write(f"STREAM = {stream}" + COMMON + AGENTS[dialect], tables=REFUND + SCRIPT)
    cut = [{"event": "model.request", "ordinal": 1, "kind": "stream_cut"}] * stream
    result = project.run(*cut)
    assert result["verdict"] == "recovered", result.doubts + result.stderr
    assert [reply.get("tools") for reply in result.events("model.reply")] == [["refund", "refund"], None]
    assert [bool(exit_["code"]) for exit_ in result.events("worker.exit")] == [True] * stream + [False]


def test_an_endpoint_that_the_stand_in_lacks_is_inconclusive(project):
    source = "import openai\npost(key='k')\nopenai.OpenAI().embeddings.create(model='m', input='x')"
    result = project.write(source, tables=REFUND + SCRIPT).check()
    assert (result.exit_code, result.codes) == (3, set())
    assert "/v1/embeddings" in result.doubts
