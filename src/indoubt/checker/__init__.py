"""Pure rules: a history in, a grade out. Nothing here is shared with the code that it judges."""

from indoubt.checker.verdict import grade

__all__ = ["grade"]
