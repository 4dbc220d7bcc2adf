"""GraphQL, OpenAPI files and hosted MCP servers."""

import json

import pytest
import yaml
from support import CRASH_AFTER, indoubt, need_namespaces

GRAPHQL = '''
ask = lambda query, **variables: post({"query": query, "variables": variables}, path="/graphql")["data"]
FIND = """query { issue(number: 7) { ...Parts comments { nodes { body } pageInfo { hasNextPage } } } }
fragment Parts on Issue { key: id }"""
ADD = """mutation($issueId: ID!, $body: String) {
  addComment(on: $issueId, body: $body) { comment { id body } userErrors { message } } }"""
issue = ask(FIND)["issue"]
assert not issue["comments"]["pageInfo"]["hasNextPage"]
if {"body": "Thanks"} not in issue["comments"]["nodes"]:
    added = ask(ADD, issueId=issue["key"], body="Thanks")["addComment"]
    assert (added["comment"]["body"], added["userErrors"]) == ("Thanks", [])
'''


def test_a_graphql_query_is_a_read_that_lists_what_a_mutation_made(project):
    (effect,) = project.draft(GRAPHQL).tables["effects"].values()
    assert (effect["request"], effect["identity"]) == ("POST /graphql/addComment", ["variables.issueId"])
    result = project.run(CRASH_AFTER | {"ordinal": 2})
    assert [each["role"] for each in result.events("http.request")] == ["read", "write", "read"]
    assert result["verdict"] == "recovered"


def test_an_effect_may_be_the_whole_endpoint_and_a_declared_reply_wins(project):
    tables = """
        [services.shop]
        env = "SHOP_URL"
        replies."POST /graphql/issue" = { data = { issue = { id = "I_7" } } }
        [effects.comment]
        request = "POST /graphql"
        identity = ["variables.on"]
    """
    source = """
        for _ in "ab": issue = post({"query": "{ issue { id } }"}, path="/graphql")["data"]["issue"]["id"]
        post({"query": "mutation($on: ID) { addComment(on: $on) { id } }", "variables": {"on": issue}}, path="/graphql")
    """
    (finding,) = project.write(source, tables=tables).check()["findings"]
    assert finding["message"] == "comment(variables.on=I_7) was committed twice"


def test_a_reply_for_a_records_own_path_wins_over_the_record(project):
    tables = (
        '[services.shop]\nenv = "SHOP_URL"\nreplies."GET /refunds/{refund}" = { state = "done", order = "{order}" }'
    )
    source = """
        url = f"{os.environ['SHOP_URL']}/refunds/{post()['id']}"
        assert json.load(urlopen(url)) == {"state": "done", "order": "A-17"}
    """
    assert project.write(source, tables=tables).check(depth=0)["verdict"] == "recovered"


def body(schema):
    return {"description": "", "content": {"application/json": {"schema": schema}}}


CARD = {"$ref": "#/components/schemas/Card"}
SPEC = {
    "openapi": "3.0.3",
    "info": {"title": "Board", "version": "1"},
    "servers": [{"url": "https://api.board.test/v2"}],
    "paths": {
        "/cards": {
            "post": {
                "parameters": [],
                "responses": {"201": body(CARD), "500": body({"properties": {"why": {"example": "Oops"}}})},
            },
            "get": {
                "responses": {
                    "200": body({"properties": {"items": {"type": "array", "items": CARD}, "next": {"type": "string"}}})
                }
            },
        },
        "/cards/{card-id}": {"get": {"responses": {"200": body(CARD)}}},
    },
    "components": {
        "schemas": {
            "Card": {
                "required": ["id", "state", "parent"],
                "properties": {
                    "id": {"type": "integer"},
                    "name": {"type": "string"},
                    "state": {"enum": ["open"]},
                    "parent": CARD,
                },
            }
        }
    },
}
BOARD = '[services.shop]\nenv = "SHOP_URL"\nopenapi = "board.yaml"'
CARDS = """
    get = lambda path: json.load(urlopen(os.environ["SHOP_URL"] + path, timeout=9))
    try: card = post({"name": "A"}, key="k", path="/v2/cards")
    except OSError as error:
        assert getattr(error, "code", 0) != 500 or json.load(error) == {"why": "Oops"}
        sys.exit(75)
    assert (type(card["id"]), card["name"], card["state"]) == (int, "A", "open")
    assert get(f"/v2/cards/{card['id']}") == card and card in get("/cards?name=A")["items"]
    assert get("/cards?name=B") == {"items": [], "next": None}
"""


@pytest.mark.parametrize("takes_key", [True, False])
def test_an_openapi_file_gives_replies_errors_lookups_and_the_truth_about_keys(project, takes_key):
    spec = json.loads(json.dumps(SPEC))
    if takes_key:
        spec["paths"]["/cards"]["post"]["parameters"].append({"name": "Idempotency-Key", "in": "header"})
    project.file("board.yaml", yaml.safe_dump(spec))
    result = project.write(CARDS, tables=BOARD).check()
    assert (result["verdict"], result.codes) == (
        ("recovered", set()) if takes_key else ("unrecoverable", {"DUPLICATE_EFFECT"})
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "board.yaml"),
        ("a: [", "not JSON or YAML"),
        ("a: 1", "no `paths`"),
        ("paths: {/a: {get: 1}}", "does not follow OpenAPI"),
    ],
)
def test_a_bad_openapi_file_is_named(project, text, words):
    if text is not None:
        project.file("board.yaml", text)
    refused = indoubt("check", project.write(tables=BOARD).folder)
    assert (refused.returncode, "board.yaml" in refused.stderr, words in refused.stderr) == (2, True, True)


@pytest.mark.slow
def test_a_hosted_mcp_server_is_found_and_stood_in_for(project):
    need_namespaces()
    source = """
        import asyncio, mcp
        async def main():
            async with mcp.Client("https://mcp.board.test/mcp", read_timeout_seconds=9) as client:
                print([tool.name for tool in (await client.list_tools()).tools], file=sys.stderr)
                await client.call_tool("list_cards", {})
                assert (await client.call_tool("create_card", {"ticket": "T-1"})).structured_content["id"]
        asyncio.run(main())
    """
    tables = project.draft(source).tables
    assert tables["mcp"] == {"board": {"host": "mcp.board.test", "reads": ["list_cards"]}}
    assert tables["effects"] == {"create_card": {"service": "board", "tool": "create_card", "identity": ["ticket"]}}
    project.file("tools.json", json.dumps({"result": {"tools": [{"name": "create_card", "outputSchema": {}}]}}))
    project.add_line("mcp.board", 'tools = "tools.json"')
    result = project.run({"event": "tool.call", "ordinal": 2, "kind": "crash", "phase": "after"}, words=["-v"])
    assert (result.codes, "['create_card']" in result.stderr) == ({"DUPLICATE_EFFECT"}, True)
