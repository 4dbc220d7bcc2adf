"""Pure rules: a history in, a grade out. Nothing here is shared with the code that it judges."""

from indoubt.checker.verdict import find_doubt, grade, residue

__all__ = ["find_doubt", "grade", "residue"]
