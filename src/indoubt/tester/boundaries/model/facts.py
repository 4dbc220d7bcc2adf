"""The named values in a prompt or a tool's result, whether it is JSON, a printed dict or `name: value` lines."""

import re

ANY_ID = "an id"  # no field has this name

_PAIR = re.compile(r"""(\w+)["']?\s*[:=]\s*(?:"([^"]*)"|'([^']*)'|([^\s,;{}\[\]()"']+))""")
_ID = re.compile(r"(?<![\w@.])(?:[A-Za-z]+[-_#]\w*\d[\w-]*|[A-Z]+\d{2,}\w*|[0-9a-f]{8}-[0-9a-f-]{27})(?![\w@])")
_MOST_CHARS = 100_000


def facts_in(text: str) -> dict[str, str]:
    """The first value of each name."""
    text, facts = text[:_MOST_CHARS].replace('\\"', '"'), dict[str, str]()
    for name, double_quoted, single_quoted, bare in _PAIR.findall(text):
        if not bare.startswith("//"):  # a URL's scheme
            facts.setdefault(name, double_quoted or single_quoted or bare.rstrip("."))
    if ids := ids_in(text):
        facts[ANY_ID] = ids[0]
    return facts


def ids_in(text: str) -> list[str]:
    return _ID.findall(text[:_MOST_CHARS])
