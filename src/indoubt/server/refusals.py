"""The ways in which a request is turned down."""

from indoubt.server.tokens import Token


class RefusedError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def bad_token() -> RefusedError:
    return RefusedError(401, "BAD_TOKEN", "the token is missing, unknown or revoked")


def out_of_scope(message: str) -> RefusedError:
    return RefusedError(403, "SCOPE_MISMATCH", message)


def need_job(token: Token, job: str) -> None:
    if not token.covers_job(job):
        raise out_of_scope(f"the token is not for job {job!r}; it is for: {', '.join(token.jobs) or 'none'}")


def need_subject(token: Token, claimed: str | None) -> None:
    if claimed not in (None, token.subject):
        raise RefusedError(403, "SUBJECT_MISMATCH", f"the token is {token.subject}'s, and cannot act as {claimed}")
