"""Every model API, and where its clients look for it."""

from fnmatch import fnmatchcase
from typing import cast

from indoubt.tester.boundaries.model import chat, converse, gemini, messages, ollama, responses
from indoubt.tester.boundaries.model.conversation import Dialect
from indoubt.tester.net.endpoints import LOCALHOST, Address

NAMES = "Chat Completions, Responses, Messages, generateContent, Converse and Ollama's chat"
USUAL_ADDRESSES: tuple[Address, ...] = (
    *((host, 443) for host in ("api.openai.com", "api.anthropic.com", "generativelanguage.googleapis.com")),
    *((host, 443) for host in ("*aiplatform.googleapis.com", "bedrock-runtime*.amazonaws.com", "ollama.com")),
    *((f"*.{name}.azure.com", 443) for name in ("openai", "cognitiveservices", "services.ai")),
    (LOCALHOST, 11434),
)

_DIALECTS = cast(list[Dialect], [chat, responses, messages, gemini, converse, ollama])


def dialect_of(path: str) -> Dialect | None:
    return next((dialect for dialect in _DIALECTS if dialect.PATH.search(path)), None)


def is_usual_address(host: str, port: int | None) -> bool:
    return any(port == usual and fnmatchcase(host, pattern) for pattern, usual in USUAL_ADDRESSES)
