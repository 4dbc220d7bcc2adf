"""Every reply of every profile, against what its vendor has published.

botocore and Google's client bring their own specs. For the others, VENDOR_SPECS names a folder; see docs/testing.md.
"""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import botocore.parsers
import botocore.session
import botocore.validate
import googleapiclient
import jsonschema
import pytest
import yaml

from indoubt.tester.boundaries.effect_store import EffectStore
from indoubt.tester.boundaries.http import profile as profiles
from indoubt.tester.boundaries.http.openapi import read_openapi
from indoubt.tester.boundaries.http.profile_stand_in import ProfileStandIn
from indoubt.tester.boundaries.http.sqs import SqsStandIn
from indoubt.tester.boundaries.http.state import ServiceState
from indoubt.tester.boundaries.http.table import Service
from indoubt.tester.boundaries.learning import Calibration, Observations
from indoubt.tester.contract.model import Agent, Contract
from indoubt.tester.engine.journal import Journal
from indoubt.tester.net.http_server import Request

PARTS = {"account": "AC" + "0" * 32, "number": "7", "id": "7"}
# One body with whatever any route needs.
BODY = {"channel": "C0000000001", "ts": "1900000000.000001", "name": "general", "text": "Hi", "content": "eA=="}
BODY |= {"labels": ["bug"], "ref": "refs/heads/a", "message": "Add", "To": "+15005550001", "From": "+15005550006"}
BODY |= {"Entries": [{"Id": "a", "MessageBody": "b"}], "MessageBody": "b", "QueueName": "q", "TopicArn": "t"}
SPECS = {
    "stripe": "spec3.yaml",
    "github": "api.github.com.json",
    "slack": "slack_web_openapi_v2.json",
    "twilio": "twilio_api_v2010.json",
    "sendgrid": "tsg_mail_v3.json",
}


def serve(profile):
    """A function from a route to the stand-in's response."""
    contract, state = Contract(folder=Path(), agent=Agent(command=["x"])), ServiceState()
    context = SimpleNamespace(contract=contract, journal=Journal(float), unix_time=lambda: 1.8e9, keeps_payloads=False)
    context.observations, context.calibration = Observations(), Calibration()
    kind = SqsStandIn if profile.engine == "sqs" else ProfileStandIn
    stand_in = kind(Service(), EffectStore("api", context, state.records), state, profile)

    def ask(route, body=BODY, headers=None):
        method, path = route.split()
        parts = PARTS | (
            {"id": "SM" * ("Messages" in path) + "CA" * ("Calls" in path) + "0" * 32} if "2010" in path else {}
        )
        path = re.sub(r"\{(\w+)\+?\}", lambda part: parts.get(part[1], "x"), path)
        data = b"" if method == "GET" else json.dumps(body).encode()
        call = stand_in.open(Request(method, path, {"host": "api.test"} | (headers or {}), data), None)
        context.journal.record(call.event, "worker")
        return stand_in.answer(call).response

    return ask


def replies(name):
    """Writes go first, so that the lists have something in them, and deletes last."""
    profile = profiles.all_profiles()[name]
    ask, order = serve(profile), ["create", "put", "change", "list", "read", "delete"]
    routes = sorted(
        (route for route in profile.routes if "{_" not in route), key=lambda r: order.index(profile.routes[r].does)
    )
    return {route: ask(route) for route in routes}


def read_spec(name):
    path = Path(os.environ.get("VENDOR_SPECS", "")) / SPECS[name]
    if not path.is_file():
        pytest.skip(f"VENDOR_SPECS names no folder with {SPECS[name]}")
    return path, json.loads(path.read_text()) if path.suffix == ".json" else yaml.load(
        path.read_text(), yaml.CSafeLoader
    )


def with_nulls(value):
    """OpenAPI's `nullable`, in JSON Schema's terms."""
    if isinstance(value, list):
        return list(map(with_nulls, value))
    if not isinstance(value, dict):
        return value
    inner = {name: with_nulls(each) for name, each in value.items()}
    return {"anyOf": [{"type": "null"}, inner]} if value.get("nullable") is True else inner


def shape_of(path):
    return re.sub(r"\{[^}]*\}", "{}", path)


def problems_with(spec, operation, response):
    declared = operation["responses"].get(str(response.status))
    if declared is None:
        return [f"{response.status} is not declared"]
    schema = declared.get("schema") or declared.get("content", {}).get("application/json", {}).get("schema")
    if schema is None:
        return []
    whole = {"allOf": [schema], **{name: spec[name] for name in ("components", "definitions") if name in spec}}
    return [
        f"{error.json_path}: {error.message[-120:]}"
        for error in jsonschema.Draft4Validator(whole).iter_errors(json.loads(response.body))
    ]


@pytest.mark.parametrize("name", SPECS)
def test_replies_fit_the_published_spec(name):
    spec = with_nulls(read_spec(name)[1])
    paths, problems, unlisted = {shape_of(path): item for path, item in spec["paths"].items()}, {}, []
    for route, response in replies(name).items():
        method, path = route.lower().split()[0], shape_of(route.split()[1].removeprefix(spec.get("basePath", "")))
        item = paths.get(path, {})
        if (operation := item.get(method) or (item.get("get") if name == "slack" else None)) is None:
            unlisted.append(path)
        elif found := problems_with(spec, operation, response):
            problems[route] = found
    assert problems == {}
    assert unlisted == {"sendgrid": ["/v3/messages"], "github": ["/repos/{}/{}/git/refs/{}"]}.get(name, [])


@pytest.mark.parametrize("name", ["twilio", "sendgrid", "github"])
def test_a_profile_can_be_made_from_a_vendors_whole_spec(name):
    path, spec = read_spec(name)
    profile = read_openapi(path)
    ask = serve(profile)
    assert len(profile.routes) >= len(spec["paths"])
    assert all(ask(route, {}).status < 500 for route in list(profile.routes)[::5] if " /" in route)


def test_gmails_replies_fit_its_discovery_document():
    document = json.loads(
        (Path(googleapiclient.__file__).parent / "discovery_cache/documents/gmail.v1.json").read_text()
    )
    users = document["resources"]["users"]
    methods = [
        *users["methods"].values(),
        *(each for part in users["resources"].values() for each in part.get("methods", {}).values()),
    ]
    schemas = {f"{each['httpMethod']} /{shape_of(each['path'])}": each.get("response") for each in methods}

    def check(value, schema):
        schema = document["schemas"].get(schema.get("$ref"), schema)
        assert type(value) is {"object": dict, "array": list, "string": str, "integer": int}[schema["type"]]
        for name, inner in value.items() if isinstance(value, dict) else ():
            check(inner, schema["properties"][name])
        for inner in value if isinstance(value, list) else ():
            check(inner, schema["items"])

    for route, response in replies("gmail").items():
        check(json.loads(response.body), schemas[shape_of(route)])


@pytest.mark.parametrize("name", ["sqs", "sns", "ses", "sesv2", "s3", "sts"])
def test_aws_replies_fit_botocores_models(name):
    model = botocore.session.get_session().get_service_model(name)
    by_path = {"POST /v2/email/outbound-emails": "SendEmail", "GET /v2/email/account": "GetAccount"}
    by_path |= {
        "PUT /{bucket}/{key+}": "PutObject",
        "GET /{bucket}": "ListObjectsV2",
        "HEAD /{bucket}/{key+}": "HeadObject",
    }
    by_path |= {"GET /{bucket}/{key+}": "GetObject", "DELETE /{bucket}/{key+}": "DeleteObject"}
    by_path |= {"HEAD /{bucket}": "HeadBucket", "PUT /{bucket}": "CreateBucket"}
    for route, response in replies(name).items():
        shape = model.operation_model(by_path.get(route) or route.partition("/")[2]).output_shape
        if shape is None:
            continue
        raw = {"status_code": response.status, "headers": response.headers, "body": response.body}
        raw["body"] = b"" if route.startswith("HEAD") else raw["body"]
        parsed = botocore.parsers.create_parser(model.resolved_protocol).parse(raw, shape)
        del parsed["ResponseMetadata"]
        report = botocore.validate.ParamValidator().validate(parsed, shape)
        assert (response.status < 300, report.generate_report()) == (True, ""), route


def test_every_profile_says_where_its_facts_are_from_and_names_only_errors_that_it_has():
    for profile in profiles.all_profiles().values():
        assert profile.source
        assert profile.keys.source
        named = {name for each in profile.routes.values() for name in (each.repeat, each.missing)}
        assert named - {None, "again"} <= profile.errors.keys(), profile.name


def test_a_new_profile_is_only_a_file(tmp_path, monkeypatch):
    (tmp_path / "board.toml").write_text("""
        name = "Board"
        source = "Its manual"
        hosts = ["*.board.test"]
        keys = { source = "Its manual", header = "Request-Key" }
        objects.card = { id = "{id}", name = "{name}", size = "{size=1}" }
        routes."POST /cards" = { kind = "card", id = "c{new.number}", status = 201 }
        routes."GET /cards" = { does = "list", kind = "card" }
    """)
    monkeypatch.setattr(profiles, "FOLDER", tmp_path)
    monkeypatch.setattr(profiles, "all_profiles", profiles.all_profiles.__wrapped__)
    ask = serve(*profiles.profiles_for_host("api.board.test"))
    first, again = (ask("POST /cards", {"name": "A", "size": "3"}, {"request-key": "k"}) for _ in range(2))
    assert (first.status, json.loads(first.body)["size"]) == (201, 3)
    assert json.loads(ask("GET /cards").body) == [json.loads(again.body)]
