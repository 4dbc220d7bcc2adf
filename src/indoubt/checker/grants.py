"""Who held which permission at each point of a ledger's log, worked out from the log alone."""

from indoubt.history.ledger import Entry, Grant


class Permissions:
    def __init__(self) -> None:
        self.grants: dict[str, Grant] = {}
        self.revoked_grants: set[str] = set()
        self.revoked_jobs: set[str] = set()
        self.guarded_jobs: set[str] = set()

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
            if grant.job != entry.job or not _permits(grant, action) or not _within(entry.resource, grant.resources):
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
            or any(not _permits(parent, action) for action in child.actions)
            or any(not _within(resource, parent.resources) for resource in child.resources)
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
        lineage: list[Grant] = []
        while grant_id in self.grants and self.grants[grant_id] not in lineage:
            lineage.append(self.grants[grant_id])
            grant_id = lineage[-1].parent
        return lineage


def _permits(grant: Grant, action: str) -> bool:
    return action in grant.actions or (action != "read" and _within(action, grant.actions))


def _within(name: str | None, patterns: tuple[str, ...]) -> bool:
    prefixes = tuple(pattern.removesuffix("*") for pattern in patterns if pattern.endswith("*"))
    return name is not None and (name in patterns or name.startswith(prefixes))
