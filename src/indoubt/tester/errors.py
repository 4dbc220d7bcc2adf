"""The two ways in which a run cannot go on as the real thing would. Both make it inconclusive."""


class CannotStartError(Exception):
    """The agent, or something that it needs, could not be started."""


class UnservedError(Exception):
    """A stand-in cannot answer as the real thing would. The message says which contract lines would let it."""
