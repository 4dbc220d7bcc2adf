"""The options of an effect, checked once."""

from typing import TypedDict

from indoubt.common.durations import Duration, parse_duration
from indoubt.ledger.attempts import Limits


class PolicyOptions(TypedDict, total=False):
    replay_safe: bool
    key_lifetime: Duration
    settle: Duration | None
    wait_to_settle: bool
    retries: int
    max_attempts: int
    deadline: Duration | None
    lease: Duration


class Policy:
    def __init__(
        self,
        *,
        replay_safe: bool = False,
        key_lifetime: Duration = "24h",
        settle: Duration | None = None,
        wait_to_settle: bool = False,
        retries: int = 2,
        max_attempts: int = 10,
        deadline: Duration | None = None,
        lease: Duration = "30s",
    ) -> None:
        if retries < 0 or max_attempts < 1:
            raise ValueError("retries must be at least 0, and max_attempts at least 1")
        self.limits = Limits(
            lease=to_seconds("lease", lease),
            max_attempts=max_attempts,
            deadline=None if deadline is None else to_seconds("deadline", deadline),
            key_lifetime=to_seconds("key_lifetime", key_lifetime) if replay_safe else None,
        )
        self.replay_safe = replay_safe
        self.settle = None if settle is None else 0.0 if settle == 0 else to_seconds("settle", settle)
        self.wait_to_settle = wait_to_settle
        self.retries = retries


def to_seconds(name: str, duration: Duration) -> float:
    try:
        return parse_duration(duration)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
