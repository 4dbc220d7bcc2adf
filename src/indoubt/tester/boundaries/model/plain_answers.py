"""What a model's client asks besides the next move: embeddings, counts, listings and Google's credentials.

None of these changes anything, or is a step of the job, so they get no faults.
"""

import math
import re
import struct
import zlib
from collections.abc import Callable
from typing import Any

import msgspec

from indoubt.tester.boundaries.model.conversation import text_of
from indoubt.tester.net.http_server import Request, Response

MAX_DIMENSIONS = 16_384

_SIZES = {"3-large": 3072, "gemini-embedding": 3072, "titan-embed-text-v2": 1024, "mxbai": 1024, "minilm": 384}
_METADATA = {"Metadata-Flavor": "Google"}
_TOKEN = {"access_token": "stand-in", "expires_in": 3600, "token_type": "Bearer"}


def answer_plainly(request: Request) -> Response | None:
    if request.headers.get("metadata-flavor") == "Google":
        return _answer_as_metadata_server(request.path)
    for pattern, answer in _ANSWERS:
        if re.search(pattern, request.path):
            return Response.json(200, answer(msgspec.json.decode(request.body or b"{}"), request.path))
    return None


def _embed(text: object, model: str, size: int | None, usual_size: int) -> list[float]:
    """Texts that share words are near each other, so a search over them finds something sensible."""
    size = min(size or next((each for name, each in _SIZES.items() if name in model), usual_size), MAX_DIMENSIONS)
    vector = [0.0] * size
    for word in re.findall(r"\w+", str(text).lower()) or [""]:
        vector[zlib.crc32(word.encode()) % size] += 1
    length = math.hypot(*vector)
    return [each / length for each in vector]


def _texts(given: Any) -> list[Any]:
    is_one = not isinstance(given, list) or all(isinstance(token, int) for token in given[:1])
    return [given] if is_one else given


def _openai_embeddings(request: Any, path: str) -> object:
    model, data = request.get("model", path), []
    for index, text in enumerate(_texts(request["input"])):
        vector = _embed(text, model, request.get("dimensions"), 1536)
        packed = struct.pack(f"<{len(vector)}f", *vector) if request.get("encoding_format") == "base64" else None
        data.append({"object": "embedding", "index": index, "embedding": packed or vector})
    return {"object": "list", "data": data, "model": model, "usage": {"prompt_tokens": 1, "total_tokens": 1}}


def _gemini_embedding(request: Any, path: str) -> object:
    return {"values": _embed(text_of(request["content"]["parts"]), path, request.get("outputDimensionality"), 768)}


def _vertex_embeddings(request: Any, path: str) -> object:
    size, counts = request.get("parameters", {}).get("outputDimensionality"), {"token_count": 1, "truncated": False}
    vectors = (_embed(each["content"], path, size, 768) for each in request["instances"])
    return {"predictions": [{"embeddings": {"values": vector, "statistics": counts}} for vector in vectors]}


def _bedrock_embeddings(request: Any, path: str) -> object:
    if "texts" in request:  # Cohere's form
        return {"id": "1", "embeddings": [_embed(text, path, None, 1024) for text in request["texts"]]}
    return {"embedding": _embed(request["inputText"], path, request.get("dimensions"), 1536), "inputTextTokenCount": 1}


def _ollama_embeddings(request: Any, _: str) -> object:
    if "input" not in request:
        return {"embedding": _embed(request["prompt"], request["model"], None, 768)}
    vectors = [_embed(text, request["model"], request.get("dimensions"), 768) for text in _texts(request["input"])]
    return {"model": request["model"], "embeddings": vectors}


def _fixed(body: object) -> Callable[[Any, str], object]:
    return lambda *_: body


def _answer_as_metadata_server(path: str) -> Response:
    if path.endswith("/token"):
        return Response.json(200, _TOKEN, _METADATA)
    if "/service-accounts/" in path and path.endswith("/"):
        return Response.json(200, {"email": "agent@stand-in.test", "scopes": [], "aliases": ["default"]}, _METADATA)
    text = b"googleapis.com" if "universe" in path else b"stand-in"
    return Response(200, text, {"Content-Type": "application/text", **_METADATA})


_ANSWERS: list[tuple[str, Callable[[Any, str], object]]] = [
    (r"/api/embed(dings)?$", _ollama_embeddings),
    (r"/embeddings$", _openai_embeddings),
    (r":embedContent$", lambda request, path: {"embedding": _gemini_embedding(request, path)}),
    (
        r":batchEmbedContents$",
        lambda asked, path: {"embeddings": [_gemini_embedding(r, path) for r in asked["requests"]]},
    ),
    (r"embedding.*:predict$", _vertex_embeddings),
    (r"^/model/.*embed.*/invoke$", _bedrock_embeddings),
    (r":countTokens$|/count[-_]tokens$", _fixed({"totalTokens": 1, "input_tokens": 1, "inputTokens": 1})),
    (r"/moderations$", _fixed({"results": [{"flagged": False, "categories": {}, "category_scores": {}}]})),
    (r"/models$|/api/(tags|ps)$", _fixed({"object": "list", "data": [], "models": []})),
    (r"/api/show$", _fixed({"template": "{{ .Tools }}", "model_info": {}, "capabilities": ["completion", "tools"]})),
    (r"/api/(pull|version)$", _fixed({"status": "success", "version": "0.12.0"})),
    (r"/traces/ingest$", _fixed({})),
]
