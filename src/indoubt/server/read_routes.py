"""Reading the ledger."""

from itertools import islice

from indoubt.checker.ledger_audit import audit_ledger
from indoubt.history.ledger import READ_ACTION, Effect, Grant
from indoubt.history.report import Violation
from indoubt.ledger import protocol
from indoubt.ledger.authority import covers, denied, find_denial
from indoubt.ledger.operation import Caller
from indoubt.ledger.queue import Delivery
from indoubt.ledger.tables import address, read_snapshot
from indoubt.server.refusals import RefusedError, need_job, out_of_scope
from indoubt.server.routes import API_ROLES, READERS, RequestContext, Routes
from indoubt.store.transactions import Transaction

_PAGE_BYTES = 8 * 2**20

routes = Routes()


@routes.add("GET /v1/whoami", API_ROLES)
def whoami(context: RequestContext) -> protocol.Identity:
    """The token's subject and limits, and the time on the server's database."""
    token = context.token
    return protocol.Identity(token.subject, token.role, token.jobs, token.queues, context.service.backend.now())


@routes.add("GET /v1/effects", ("worker", *READERS))
def effects(context: RequestContext, given: protocol.EffectsQuery) -> list[Effect]:
    _need_to_read(context, given.job)
    backend, page, size = context.service.backend, [], 0
    if given.key is not None:
        return list(filter(None, [backend.find(given.job or Caller().job, given.key)]))
    after = address(given.after_job, given.after_key or "") if given.after_job else ""
    for effect in backend.effects(given.job, given.state, after):
        page.append(effect)
        size += len(effect.payload or "") + len(effect.result or "")
        if len(page) == protocol.PAGE_SIZE or size > _PAGE_BYTES:
            break
    return page


@routes.add("GET /v1/log", ("worker", *READERS))
def log(context: RequestContext, given: protocol.LogQuery) -> protocol.LogPage:
    _need_to_read(context, given.job)
    if (given.job is None) != (given.key is None):
        raise ValueError("give both job and key, or neither")
    return list(islice(context.service.backend.log(given.job, given.key, given.after), protocol.PAGE_SIZE))


@routes.add("GET /v1/grants", READERS)
def grants(context: RequestContext) -> list[Grant]:
    """List every grant."""
    return list(context.service.backend.grants())


@routes.add("GET /v1/queue/dead", ("worker", *READERS))
def dead_letters(context: RequestContext) -> list[Delivery]:
    """List the messages that have used up their deliveries. A worker sees those of the queues that it consumes."""
    queues = context.token.queues if context.token.role == "worker" else ("*",)
    return [letter for letter in context.service.backend.dead_letters() if covers(queues, letter.queue)]


@routes.add("GET /v1/ledger/audit", READERS)
def audit(context: RequestContext) -> list[Violation]:
    """Rebuild the ledger's state from its log, and list where the tables differ."""
    with context.service.backend.store.snapshot() as reader:
        return list(audit_ledger(read_snapshot(reader)))


def _need_to_read(context: RequestContext, job: str | None) -> None:
    if context.token.role != "worker":
        return
    if job is None:
        raise out_of_scope("a worker reads only its own jobs: name one, and for the log also a key")
    need_job(context.token, job)
    transaction = Transaction(context.service.backend.store, None)
    if reason := find_denial(transaction, Caller(job, context.token.subject), READ_ACTION, "*"):
        raise RefusedError(403, reason, f"{denied(reason, 'reading', job)}. Use lookup, with a read grant")
