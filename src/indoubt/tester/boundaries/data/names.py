"""What the names of tables, keys and columns say about them."""

import functools
import re
from fnmatch import fnmatchcase

# Libraries keep their own progress in these, and write it again as often as they like.
_FRAMEWORKS_TABLES = (
    *("checkpoints", "checkpoint_blobs", "checkpoint_writes", "checkpoint_migrations"),  # LangGraph
    *("store_vectors", "store_migrations", "vector_migrations", "message_store"),
    *("dbos.*", "dbos_*", "transaction_outputs", "datasource_outputs"),
    *("app_states", "user_states", "adk_*", "agno_*", "ai.agno_*", "mastra_*"),
    *("sessions", "agent_sessions", "agent_messages", "message_structure", "turn_usage", "django_session"),
    *("latest_kickoff_task_outputs", "long_term_memories", "flow_states"),  # CrewAI
    *("celery_*", "kombu_*", "procrastinate_*", "pgboss.*", "graphile_worker.*", "apscheduler_jobs"),
    *("alembic_version", "*migrations", "knex_migrations_lock", "flyway_schema_history", "sequelizemeta"),
    "indoubt_*",
    "*.indoubt_*",
)
# These have everyday names, so they are a framework's only beside a table that has not.
_ONLY_BESIDE = {
    "checkpoints": ("writes",),
    "store_migrations": ("store",),
    "app_states": ("events",),  # ADK
    "dbos_migrations": (
        *("workflow_*", "operation_outputs*", "notifications", "streams", "queues", "application_versions"),
        *("event_dispatch_kv", "durable_object_state", "external_objects"),
    ),
}
_FRAMEWORKS_KEYS = (
    *("rq:*", "celery*", "_kombu.*", "unacked*", "*.pidbox*", "bull:*", "arq:*", "dramatiq:*", "huey.*", "saq:*"),
    *("checkpoint:*", "checkpoint_*", "write_keys_zset:*", "agents:session:*", "message_store:*"),
)
_ID_IN_KEY = re.compile(r"[^:/]*\d[^:/]*|[^:/]*@[^:/]*")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_STATE_WORDS = re.compile(
    r"(lock|lease|mutex|cursor|offset|checkpoint|progress|state|cache|session|heartbeat|attempt|dedupe?|marker"
    r"|watermark|ratelimit)s?|idempotency|idem|retry|retries|seen"
)
_RECORD_KEEPING_WORDS = re.compile(
    r"(log|intent|run|step|trace|conversation|chat|message|inbox|event|key|token|metric|stat)s?"
    r"|sent|processed|handled|done|notified|delivered|processing|history|memory|memories|audit|status"
)
_WORK_WORDS = re.compile(r"(claim|job|task|queue)s?|outbox|pending|journal")
_NOISE_WORDS = re.compile(
    r"(attempt|failure|error|version|revision|epoch|lease|heartbeat|worker|pid|nonce|duration|elapsed|latency|time"
    r"|timestamp)s?|at|ts|until|expires|expiry|deadline|retry|retries|tries|deliveries|locked|claimed|fence|fencing"
)
_LABEL_WORDS = re.compile(r"id|is|has|status|state|stage|step|phase|kind|type|priority|flag|code|cursor|offset")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")


def is_frameworks_table(table: str, others: frozenset[str]) -> bool:
    """`others` are the tables of the same database."""
    beside = (patterns for sign, patterns in _ONLY_BESIDE.items() if sign in others)
    return any(matches_any(table, patterns) for patterns in (_FRAMEWORKS_TABLES, *beside))


def is_frameworks_key(key: str) -> bool:
    return matches_any(key, _FRAMEWORKS_KEYS)


@functools.lru_cache(maxsize=4096)
def matches_any(table: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(table.lower(), pattern.lower()) for pattern in patterns)


def key_pattern(key: str) -> str:
    """`notice:*` for notice:4.12.0. What follows the first id may be anything, and may be a secret."""
    found = _ID_IN_KEY.search(key)
    stem = key if found is None else key[: found.start()]
    if found is not None and not stem:
        stem = re.split(r"[\d@]", key)[0]
    return re.sub(r"[*?\[]", "?", stem) + ("" if found is None else "*")


def sounds_like_state(table: str, *, has_other_effects: bool) -> bool:
    """A table of events or of messages may be the whole job, but beside another effect it most likely tracks that."""
    return _has_word(table, _STATE_WORDS) or (has_other_effects and _has_word(table, _RECORD_KEEPING_WORDS))


def sounds_like_work(table: str) -> bool:
    return _has_word(table, _WORK_WORDS)


def is_noise(column: str, value: object) -> bool:
    return _has_word(column, _NOISE_WORDS) or (isinstance(value, str) and _MOMENT.match(value) is not None)


def is_label(column: str) -> bool:
    """Whether a number there names something, rather than counts it."""
    return _has_word(column, _LABEL_WORDS)


@functools.lru_cache(maxsize=4096)
def _has_word(name: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word.lower()) for word in _WORD.findall(name))
