"""Each official SDK, with strict validation of every reply and stream event against its own types where it has any."""

import pytest
from support import REFUND, need_namespaces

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
GEMINI = """
from google import genai
from google.genai import types
def refund(order: str) -> str:
    return post({"order": order}, key=order)["id"]
client = genai.Client(CREDENTIALS)
chat = client.chats.create(model="gemini-2.5-flash", config=types.GenerateContentConfig(tools=[refund]))
replies = chat.send_message_stream("Refund both") if STREAM else [chat.send_message("Refund both")]
assert Answer.model_validate_json("".join(each.text or "" for each in replies)) == Answer(refunded=2)
"""
AGENTS |= {
    "azure": AGENTS["chat"].replace(
        "openai.OpenAI(",
        "openai.AzureOpenAI(azure_endpoint='https://shop.openai.azure.com', api_version='1', api_key='x', ",
    ),
    "gemini": GEMINI.replace("CREDENTIALS", "api_key='x'"),
    "vertex": GEMINI.replace("CREDENTIALS", "vertexai=True, location='us-central1'"),
    "converse": """
import boto3
api = boto3.Session("x", "x", region_name="eu-west-1").client("bedrock-runtime")
messages = [{"role": "user", "content": [{"text": "Refund both"}]}]
def ask():
    tools = {"tools": [{"toolSpec": {"name": "refund", "inputSchema": {"json": schema}}}]}
    options = dict(modelId="arn:aws:bedrock:eu-west-1:1:inference-profile/m", messages=messages, toolConfig=tools)
    if not STREAM:
        return api.converse(**options)["output"]["message"]["content"]
    starts, texts = {}, {}
    for name, event in (next(iter(each.items())) for each in api.converse_stream(**options)["stream"]):
        if name == "contentBlockStart":
            starts[event["contentBlockIndex"]] = event["start"]["toolUse"]
        elif name == "contentBlockDelta":
            index, delta = event["contentBlockIndex"], event["delta"]
            texts[index] = texts.get(index, "") + (delta.get("text") or delta["toolUse"]["input"])
    uses = [{"toolUse": start | {"input": json.loads(texts[index])}} for index, start in starts.items()]
    return uses or [{"text": texts[0]}]
uses = [block["toolUse"] for block in ask()]
results = [{"toolResult": {"toolUseId": use["toolUseId"], "content": [{"text": refund(use["input"])}]}} for use in uses]
messages += [{"role": "assistant", "content": [{"toolUse": use} for use in uses]}, {"role": "user", "content": results}]
assert Answer.model_validate_json(ask()[0]["text"]) == Answer(refunded=2)
""",
    "ollama": """
import ollama
def ask():
    tools = [{"type": "function", "function": {"name": "refund", "parameters": schema}}]
    replies = ollama.chat("m", messages, tools=tools, stream=STREAM, format=Answer.model_json_schema())
    return [each.message for each in (replies if STREAM else [replies])]
calls = [call for each in ask() for call in each.tool_calls or ()]
messages.append({"role": "assistant", "tool_calls": calls})
messages += [{"role": "tool", "content": refund(call.function.arguments)} for call in calls]
assert Answer.model_validate_json("".join(each.content for each in ask())) == Answer(refunded=2)
""",
    "messages on bedrock": AGENTS["messages"]
    .replace(
        "anthropic.Anthropic(",
        "anthropic.AnthropicBedrock(aws_access_key='x', aws_secret_key='x', aws_region='us-east-1', ",
    )
    .replace('model="m"', 'model="us.anthropic.claude"')
    .replace("api.parse(", "api.create(")
    .replace(", output_format=Answer", "")
    .replace("ask().parsed_output", "Answer.model_validate_json(ask().content[0].text)"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", AGENTS)
@pytest.mark.slow
@pytest.mark.full_only("*-False")
def test_parallel_calls_and_structured_output(project, dialect, stream):
    need_namespaces()
    project.write(f"STREAM = {stream}" + COMMON + AGENTS[dialect], tables=REFUND + SCRIPT)
    cut = [{"event": "model.request", "ordinal": 1, "kind": "stream_cut"}] * stream
    result = project.run(*cut)
    assert result["verdict"] == "recovered", result.doubts + result.stderr
    assert [reply.get("tools") for reply in result.events("model.reply")] == [["refund", "refund"], None]
    assert [bool(exit_["code"]) for exit_ in result.events("worker.exit")] == [True] * stream + [False]


def test_an_endpoint_that_the_stand_in_lacks_is_inconclusive(project):
    source = "import openai\npost(key='k')\nopenai.OpenAI().images.generate(prompt='x')"
    result = project.write(source, tables=REFUND + SCRIPT).check()
    assert (result.exit_code, result.codes) == (3, set())
    assert "/v1/images/generations" in result.doubts


@pytest.mark.slow
def test_embeddings_are_answered_plainly_and_are_no_effect(project):
    need_namespaces()
    source = """
        import boto3, ollama, openai
        from google import genai
        texts = ["late parcel", "a late parcel", "broken lid"]
        vectors = [each.embedding for each in openai.OpenAI().embeddings.create(model="m", input=texts).data]
        nearness = [sum(a * b for a, b in zip(vectors[0], other)) for other in vectors]
        assert len(vectors[0]) == 1536 and nearness == sorted(nearness, reverse=True)
        assert len(ollama.embed("m", texts).embeddings) == 3
        client = genai.Client(api_key="x")
        assert len(client.models.embed_content(model="gemini-embedding-001", contents=texts).embeddings) == 3
        bedrock = boto3.Session("x", "x", region_name="us-east-1").client("bedrock-runtime")
        reply = bedrock.invoke_model(modelId="amazon.titan-embed-text-v2:0", body='{"inputText": "a"}')
        assert len(json.load(reply["body"])["embedding"]) == 1024
        post(key="k")
    """
    result = project.write(source, tables=REFUND + SCRIPT).check(depth=0)
    assert (result["verdict"], len(result.events("http.request"))) == ("recovered", 1), result.stderr


CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
USE = {"toolUse": {"toolUseId": "c1", "name": "refund", "input": {}}}
AGAIN = {"role": "user", "content": "Again"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/chat/completions", {"messages": [{"role": "assistant", "tool_calls": [CALL]}, AGAIN]}),
        ("/chat/completions", {"messages": [{"role": "tool", "tool_call_id": "c1", "content": "ok"}]}),
        ("/responses", {"input": [{"type": "function_call", "call_id": "c1", "name": "refund"}, AGAIN]}),
        (
            "/messages",
            {
                "messages": [
                    {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "refund", "input": {}}]},
                    AGAIN,
                ]
            },
        ),
        (
            "/model/m/converse",
            {"messages": [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [{"text": "Again"}]}]},
        ),
        (
            "/models/m:generateContent",
            {"contents": [{"role": "user", "parts": [{"functionResponse": {"name": "refund"}}]}]},
        ),
    ],
)
def test_a_tool_call_and_its_result_must_pair_up(project, path, body):
    source = f"post(key='k')\nurlopen(os.environ['OPENAI_BASE_URL'] + {path!r}, json.dumps({body!r}).encode(), 9)"
    result = project.write(source, tables=REFUND + SCRIPT).check()
    assert [reply["action"] for reply in result.events("model.reply")] == ["refuse"]
    assert "HTTP Error 400" in result.stderr
