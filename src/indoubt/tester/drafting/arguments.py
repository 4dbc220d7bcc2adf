"""What a model would put in a tool's arguments, or in its final answer, given what it has been told."""

import re
from contextlib import suppress
from typing import Any

from indoubt.tester.boundaries.model.facts import ANY_ID, facts_in, ids_in
from indoubt.tester.boundaries.schema_example import Schema, example, kind_of, plain_value, stated_value

_FREE_TEXT = {"reason", "message", "note", "notes", "text", "body", "comment", "summary", "description", "subject"}
_FREE_TEXT |= {"content", "title", "details", "explanation", "memo", "reply", "answer", "msg", "html"}
_A_TASK = {"input", "request", "task", "query", "prompt", "question", "instruction", "instructions"}
_KINDS = (  # words of a name, how such a value looks, and one to fall back on
    ({"phone", "mobile", "sms", "tel"}, r"\+\d[\d -]{7,16}\d", "+15005550006"),
    (
        {"email", "mail", "to", "recipient", "recipients", "cc"},
        r"[\w.+-]+@[\w.-]*\w|\+\d{8,15}",
        "customer@example.com",
    ),
    ({"url", "link", "uri"}, r"https?://[^\s\"'<>]*[\w/]", "https://example.com/"),
    ({"channel"}, r"(?<!\w)#[a-z][\w-]+|\bC[A-Z0-9]{8,}\b", "#general"),
    ({"repo", "repository"}, r"(?<![\w/:.])[\w.-]+/[\w.-]*\w(?![\w/])", "example/stand-in"),
    ({"date", "day"}, r"\d{4}-\d\d-\d\d", "2030-01-15"),
    ({"currency"}, r"\b(?:usd|eur|gbp|USD|EUR|GBP)\b", "usd"),
)
_VAGUE = {"id", "number", "no", "name", "the", "of"}
_BAD_NEWS = re.compile(r"(?i)unknown|unconfirmed|uncertain|doubt|fail|error|escalat|human|review|retry|pending|reject")
_GOOD_NEWS = re.compile(r"(?i)^(committed|succe|done|ok|complete|resolved|approved?$|sent|refunded)")
_EXAMPLE = re.compile(r"""(?i)(?:e\.g\.|such as|like|example:?)[, ]+["'`]?([\w#@.+/-]*\d[\w-]*)""")


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_free_text(name: str) -> bool:
    return (words_of(name) or [""])[-1] in _FREE_TEXT


class Guesser:
    def __init__(self, asked: str, background: str, results: list[str]) -> None:
        """`asked` is the user's latest request, `background` all else that was said, and `results` the tools'."""
        self._asked, self._prompt = asked, f"{asked}\n{background}"
        self._facts = facts_in(self._prompt)
        self._found = {name: value for result in results for name, value in facts_in(result).items()}
        self.reused: dict[str, str] = {}  # the arguments that came from a result, with the field that each came from

    def arguments(self, schema: Schema) -> dict[str, Any]:
        self.reused = {}
        return dict(example(schema, schema, self._argument, self._is_worth_giving))

    def answer(self, schema: Schema, *, is_success: bool) -> dict[str, Any]:
        def leaf(inner: Schema, path: tuple[str, ...]) -> Any:
            name, options = path[-1] if path else "", [each for each in inner.get("enum", ()) if isinstance(each, str)]
            if kind_of(inner) == "boolean":
                return bool(_BAD_NEWS.search(name)) != is_success
            if options and not is_success:
                bad = sorted(filter(_BAD_NEWS.search, options), key=lambda each: not each.lower().startswith("un"))
                return (bad or options[-1:])[0]
            if good := next(filter(_GOOD_NEWS.search, options), None):
                return good
            if not options and kind_of(inner) == "string" and (is_free_text(name) or name == "status"):
                words = "Done." if is_success else "I could not confirm that the work was done."
                return plain_value(inner, ("done" if is_success else "unknown") if name == "status" else words)
            return self._argument(inner, path)

        answer = example(schema, schema, leaf, lambda *_: False)
        return answer if isinstance(answer, dict) else {}

    def _is_worth_giving(self, schema: Schema, path: tuple[str, ...]) -> bool:
        return len(path) == 1 and path[0] in self._facts and kind_of(schema) not in ("object", "array")

    def _argument(self, schema: Schema, path: tuple[str, ...]) -> Any:
        name = path[-1] if path else ""
        if options := schema.get("enum"):
            said = (each for each in options if str(each).replace("_", " ").lower() in self._prompt.lower())
            return next(said, options[0])
        if "const" in schema:
            return schema["const"]
        if kind_of(schema) == "boolean":
            return schema.get("default", not re.search(r"dry|test|preview", name))
        if kind_of(schema) in ("integer", "number"):
            return plain_value(schema, "", self._number(name, schema, is_outermost=len(path) == 1))
        text = self._text(name, schema, is_outermost=len(path) == 1)
        return plain_value(schema, "") if text is None else text[: schema.get("maxLength")]

    def _text(self, name: str, schema: Schema, *, is_outermost: bool) -> str | None:
        words, about = set(words_of(name)), str(schema.get("description", ""))
        if is_free_text(name):
            about_what = "".join(f" for {each}" for each in ids_in(self._asked)[:1])
            return str(plain_value(schema, f"The {' '.join(words_of(name))}{about_what}."))
        if name in _A_TASK:
            return self._asked or "Go on."
        if (fact := self._fact(name, is_outermost=is_outermost)) is not None:
            return fact
        for names, pattern, fallback in _KINDS:
            if words & names or (names & set(words_of(about)) and "phone" in names):
                return found[0] if (found := re.search(pattern, self._prompt)) else fallback
        if schema.get("format"):
            return None
        ids = _fitting(ids_in(self._prompt), schema.get("pattern") or "")
        after_its_word = (
            each
            for each in ids
            for word in words - _VAGUE
            if re.search(rf"(?i){word}\W+(\w+\W+)?{re.escape(each)}", self._prompt)
        )
        if near := next(after_its_word, None):
            return near
        if "id" in words and is_outermost and ANY_ID in self._found and self._found[ANY_ID] not in self._prompt:
            self.reused[name] = ANY_ID
            return self._found[ANY_ID]
        number = re.search(rf"(?i)\b{(words_of(name) or ['id'])[0]}\W+(\d+)\b", self._prompt)
        stated = stated_value(schema) or (found[1] if (found := _EXAMPLE.search(about)) else None)
        return number[1] if number else ids[0] if ids and "name" not in words else str(stated or f"{name}-1")

    def _number(self, name: str, schema: Schema, *, is_outermost: bool) -> float:
        with suppress(ValueError):
            return float(self._fact(name, is_outermost=is_outermost, is_number=True) or "")
        if price := re.search(r"[$€£]\s?(\d+(?:\.\d\d?)?)", self._prompt):
            return round(float(price[1]) * 100) if "cents" in words_of(name) else float(price[1])
        number, stated = re.search(r"(?<![\w.+-])\d{1,9}\b(?!-)", self._prompt), stated_value(schema)
        return float(number[0]) if number else stated if isinstance(stated, int | float) else 1

    def _fact(self, name: str, *, is_outermost: bool, is_number: bool = False) -> str | None:
        """The value whose name is most like this one. The prompt's prose breaks a tie, as in "the goodwill amount"."""
        wanted, prose = set(words_of(name)), set(words_of(re.sub(r"\{.*\}", "", self._prompt, flags=re.DOTALL)))
        best, best_score = None, 0.0
        for is_found, facts in ((False, self._facts), (True, self._found)):
            for key, value in facts.items():
                words = set(words_of(key))
                if key == ANY_ID or not _may_stand_for(words, wanted, value, is_number=is_number):
                    continue
                score = 10 * (words - _VAGUE == wanted - _VAGUE) + 2 * len(wanted & words) + len(words & prose - wanted)
                if score > best_score:
                    best, best_score = (key, value, is_found), score
        if best is not None and best[2] and is_outermost:
            self.reused[name] = best[0]
        return best and best[1]


def _may_stand_for(words: set[str], wanted: set[str], value: str, *, is_number: bool) -> bool:
    """`goodwill_cents` may stand for `amount_cents`, but `customer_name` not for `customer_email`."""
    if words != wanted and not (words & wanted) - _VAGUE:
        return False
    if is_number:
        return re.fullmatch(r"-?[\d.]+", value) is not None
    return words - _VAGUE <= wanted or wanted - _VAGUE <= words


def _fitting(texts: list[str], pattern: str) -> list[str]:
    try:
        return [text for text in texts if re.search(pattern, text)]
    except re.error:  # JSON Schema's patterns are JavaScript's
        return texts
