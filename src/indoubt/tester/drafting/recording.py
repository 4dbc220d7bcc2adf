"""`--record`: the one place where a real key is sent, and only to the URL that the user gave."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from indoubt.tester.boundaries.http.upstream import fetch
from indoubt.tester.boundaries.model import chat, messages, responses
from indoubt.tester.boundaries.model.conversation import Conversation, Dialect, Move, Said, ToolUse
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Request, Response

# The agent's other headers may hold keys from its .env file.
_PASSED_ON = ("content-type", "accept", "anthropic-version", "anthropic-beta", "openai-beta")


@dataclass
class Recording:
    """A real model, and how much of it may be used."""

    url: str
    openai_key: str
    anthropic_key: str
    max_calls: int
    calls: int = 0

    @property
    def calls_left(self) -> int:
        return self.max_calls - self.calls

    def ask(self, dialect: Dialect, request: Request, conversation: Conversation) -> tuple[Move, Response]:
        spoken: Any = dialect
        if spoken not in (chat, responses, messages):
            raise UnservedError(
                "--record speaks only OpenAI's and Anthropic's formats; leave it out, and edit the script"
            )
        if self.calls_left == 0:
            raise UnservedError(f"the recording stopped at its cap of {self.max_calls} model calls")
        body = msgspec.json.decode(request.body) | {"stream": False}
        body.pop("stream_options", None)
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        headers |= (
            {"x-api-key": self.anthropic_key} if spoken is messages else {"authorization": f"Bearer {self.openai_key}"}
        )
        base = self.url.rstrip("/")
        path = spoken.USUAL_PATH.removeprefix("/v1") if base.endswith("/v1") else spoken.USUAL_PATH
        self.calls += 1  # a call that fails counts against the cap too
        reply = fetch(base, "POST", path, headers, msgspec.json.encode(body))
        if reply.status != 200:
            raise UnservedError(f"the real model answered {reply.status}; check the URL and the API key")
        items = spoken.read_reply(reply.body)
        move = Move(re.sub(r"^\w+?[_-]", "", str(msgspec.json.decode(reply.body).get("id", ""))))
        move.text = "".join(item.text for item in items if isinstance(item, Said)) or None
        move.calls = [item for item in items if isinstance(item, ToolUse)]
        return move, dialect.write(conversation, move) if conversation.streams else reply
