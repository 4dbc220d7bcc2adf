"""Who held which permission at each point of a ledger's log, worked out from the log alone."""

from indoubt.history.ledger import Entry, Grant


class _Patterns:
    """Names, and prefixes that end in `*`."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self.exact = set(patterns)
        self._prefix_lengths = {len(pattern) - 1 for pattern in patterns if pattern.endswith("*")}

    def cover(self, name: str | None) -> bool:
        return name is not None and (
            name in self.exact or any(f"{name[:length]}*" in self.exact for length in self._prefix_lengths)
        )


class Permissions:
    def __init__(self) -> None:
        self.grants: dict[str, Grant] = {}
        self.revoked_grants: set[str] = set()
        self.revoked_jobs: set[str] = set()
        self.guarded_jobs: set[str] = set()
        self._actions: dict[str, _Patterns] = {}
        self._resources: dict[str, _Patterns] = {}

    def issue(self, grant: Grant) -> None:
        self.grants[grant.id] = grant
        self.guarded_jobs.add(grant.job)
        self._actions[grant.id], self._resources[grant.id] = _Patterns(grant.actions), _Patterns(grant.resources)

    def objections(self, entry: Entry) -> set[str]:
        """Every reason to deny this entry's caller. With none, it was permitted."""
        is_read = entry.step == "lookup"
        reasons = {"REVOKED"} if entry.job in self.revoked_jobs and not is_read else set()
        if entry.grant is None:
            return reasons | ({"NO_GRANT"} if entry.job in self.guarded_jobs else set())
        if entry.grant not in self.grants:
            return reasons | {"NO_GRANT"}
        if self.grants[entry.grant].subject != entry.subject:
            reasons.add("SUBJECT_MISMATCH")
        action = "read" if is_read else entry.action or ""
        for grant in self._lineage(entry.grant):
            is_covered = self._permits(grant, action) and self._resources[grant.id].cover(entry.resource)
            if grant.job != entry.job or not is_covered:
                reasons.add("SCOPE_MISMATCH")
        return reasons | self._lapses(entry.grant, entry.time)

    def objections_to_issuing(self, child: Grant, time: float) -> set[str]:
        if child.parent is None:
            return set()
        if child.parent not in self.grants:
            return {"NO_GRANT"}
        parent = self.grants[child.parent]
        reasons = self._lapses(parent.id, time)
        if child.issuer != parent.subject:
            reasons.add("SUBJECT_MISMATCH")
        never = float("inf")
        if (
            child.job != parent.job
            or child.delegations >= parent.delegations
            or (never if child.expires is None else child.expires)
            > (never if parent.expires is None else parent.expires)
            or any(not self._permits(parent, action) for action in child.actions)
            or any(not self._resources[parent.id].cover(resource) for resource in child.resources)
        ):
            reasons.add("SCOPE_MISMATCH")
        return reasons

    def _lapses(self, grant_id: str, time: float) -> set[str]:
        reasons = set()
        for grant in self._lineage(grant_id):
            if grant.id in self.revoked_grants:
                reasons.add("REVOKED")
            if grant.expires is not None and time >= grant.expires:
                reasons.add("EXPIRED")
        return reasons

    def _lineage(self, grant_id: str | None) -> list[Grant]:
        lineage: dict[str, Grant] = {}
        while grant_id in self.grants and grant_id not in lineage:
            lineage[grant_id] = self.grants[grant_id]
            grant_id = lineage[grant_id].parent
        return list(lineage.values())

    def _permits(self, grant: Grant, action: str) -> bool:
        actions = self._actions[grant.id]
        return action in actions.exact if action == "read" else actions.cover(action)
