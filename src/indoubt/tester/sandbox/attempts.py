"""What the guards have seen a run try. The runner decides what each means for the verdict."""

from msgspec import Struct


class BlockedAddress(Struct, frozen=True):
    host: str  # a name, an address, or the path of a socket
    port: int | None = None

    def __str__(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"


class UnansweredPort(Struct, frozen=True):
    """A loopback port on which nothing listens, inside the sandbox or out."""

    port: int


class AbsentSocket(Struct, frozen=True):
    path: str


class Listening(Struct, frozen=True):
    port: int


class RefusedWrite(Struct, frozen=True):
    path: str
    is_through_view: bool  # it was reached from the run's own folder, by a link


class MovedFolder(Struct, frozen=True):
    """One of the project's own, which an overlay cannot rename."""

    path: str


class PrivateWrite(Struct, frozen=True):
    """Outside the project, and into a layer that only this run sees."""

    path: str


class FileRead(Struct, frozen=True):
    path: str
    is_listing: bool
    is_in_view: bool  # of the project, where `hide` can take it away


class UnreadableProcess(Struct, frozen=True):
    pid: int


Attempt = (
    BlockedAddress
    | UnansweredPort
    | AbsentSocket
    | Listening
    | RefusedWrite
    | MovedFolder
    | PrivateWrite
    | FileRead
    | UnreadableProcess
)
