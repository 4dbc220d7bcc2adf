"""Pure rules: a history in, a grade out. Nothing here is shared with the code that it judges."""

from indoubt.checker.verdict import grade, residue

__all__ = ["grade", "residue"]
