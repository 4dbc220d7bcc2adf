"""Mail over SMTP, from any language. Each message is an effect, and the 250 after its last line is the reply."""

import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from indoubt.common.inputs import InputError
from indoubt.history.events import AnyEvent, SmtpMessage, SmtpReply
from indoubt.history.schedule import Fault
from indoubt.tester.boundaries.base import Accepted, Boundary, Done, Needs, RunContext
from indoubt.tester.boundaries.effect_store import EffectStore, Write
from indoubt.tester.boundaries.mail_payload import read_mail
from indoubt.tester.boundaries.payload import Payload
from indoubt.tester.boundaries.records import Records
from indoubt.tester.contract.model import Contract, Effect, seconds
from indoubt.tester.contract.values import VARIABLE, read_named
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.faults import CallType, Sees
from indoubt.tester.net.dns import is_local
from indoubt.tester.net.endpoints import LOCALHOST, Endpoint
from indoubt.tester.net.pipes import MAX_MESSAGE_BYTES, Pipe
from indoubt.tester.net.tls import MaybeTls

MAX_RECIPIENTS = 10_000
MAX_COMMAND_BYTES = 64 * 1024

# A server that has refused a message has not taken it (RFC 5321, 4.2.5), so no error comes after the commit.
_MESSAGE = CallType(
    "smtp.message", frozenset({"silence", "disconnect", "error"}), {"before": (451,)}, can_land_late=True
)
_PLAIN_PORTS, _TLS_PORTS = (25, 587, 1025, 2525, 2587), (465, 2465)
_TLS_SUFFIX = " with TLS"
_HOST = re.compile(r"[a-z0-9]([a-z0-9._-]*[a-z0-9])?")
_ADDRESS = re.compile(r"(?:FROM|TO):\s*(?:<([^>]*)>|(\S+))", re.IGNORECASE)
_SETTING = re.compile(r"(\w*(?:SMTP|MAIL))_(HOST|HOSTNAME|SERVER|PORT)|(\w*SMTP)_(URL)")
_KEYS = {"HOST": "host_env", "HOSTNAME": "host_env", "SERVER": "host_env", "PORT": "port_env", "URL": "env"}
_PROMPTS = {"PLAIN": [""], "XOAUTH2": [""], "LOGIN": ["VXNlcm5hbWU6", "UGFzc3dvcmQ6"]}  # "Username:", "Password:"


class MailServer(Struct, frozen=True, kw_only=True):
    host: Annotated[str | None, Meta(examples=['"smtp.mail.test"'])] = None
    port: Annotated[int, Meta(ge=1, le=65535, examples=["587"])] = 587
    implicit_tls: Annotated[bool | None, Meta(examples=["true"])] = None
    host_env: Annotated[str | None, Meta(examples=['"SMTP_HOST"'])] = None
    port_env: Annotated[str | None, Meta(examples=['"SMTP_PORT"'])] = None
    env: Annotated[str | None, Meta(examples=['"SMTP_URL"'])] = None


class SmtpBoundary(Boundary):
    """A server answers on all the usual ports, since an agent may take its host from a variable and not its port."""

    TABLE = "smtp"
    TABLE_TYPE = dict[str, MailServer]
    NAMES_SERVICES = True
    CALL_TYPES = (_MESSAGE,)

    @classmethod
    def read_table(cls, table: object, folder: Path) -> dict[str, MailServer]:
        servers = read_named(MailServer, cls.TABLE, table)
        return {name: _normalise(server, f"smtp.{name}") for name, server in servers.items()}

    @classmethod
    def read_effect(cls, effect: Effect, place: str) -> Effect:
        for key in ("lookup", "key_argument", "key_lifetime", "reply", "lookup_reply", "status"):
            if getattr(effect, key) is not None:
                raise InputError(f"{place}.{key}: SMTP has no keys, no lookup and only one reply; remove it")
        return effect

    @classmethod
    def needs(cls, contract: Contract, struck_events: frozenset[str]) -> Needs:
        endpoints = []
        for number, (name, server) in enumerate(contract.tables.get(cls.TABLE, {}).items(), 1):
            host = server.host or f"relay{number}.indoubt.test"
            url = f"{'smtps' if server.implicit_tls else 'smtp'}://stand-in:stand-in@{host}:{server.port}"
            values = ((server.host_env, host), (server.port_env, str(server.port)), (server.env, url))
            variables = {variable: value for variable, value in values if variable is not None}
            is_tls = dict.fromkeys(_PLAIN_PORTS, False) | dict.fromkeys(_TLS_PORTS, True)
            is_tls[server.port] = server.implicit_tls
            plain, tls = (tuple((host, port) for port in is_tls if is_tls[port] == kind) for kind in (False, True))
            endpoints.append(Endpoint(f"smtp.{name}", plain, variables, has_tls=True, is_chosen=True))
            endpoints.append(Endpoint(f"smtp.{name}{_TLS_SUFFIX}", tls, has_tls=True, is_chosen=True))
        return Needs(endpoints=endpoints)

    @classmethod
    def entry_for_address(cls, host: str, port: int) -> dict[str, Any] | None:
        is_mail = port in (*_PLAIN_PORTS, *_TLS_PORTS) or (host.startswith("smtp") and port not in (80, 443))
        return {"host": host, "port": port} if is_mail else None

    @classmethod
    def entries_for_variables(cls, names: list[str], already_set: dict[str, str]) -> dict[str, dict[str, Any]]:
        servers: dict[str, dict[str, Any]] = {}
        for name in names:
            if (found := _SETTING.fullmatch(name)) is None:
                continue
            prefix, setting = filter(None, found.groups())
            server, key, value = servers.setdefault(prefix.lower(), {}), _KEYS[setting], already_set.get(name, "")
            # What its own .env says may override our variables, so that is the address to stand in for.
            if key == "host_env" and _HOST.fullmatch(value.lower()):
                server["host"] = value.lower()
            elif key == "port_env" and value.isdecimal() and 0 < int(value) < 2**16:
                server["port"] = int(value)
            else:
                server[key] = name
        return {name: keys for name, keys in servers.items() if keys.keys() - {"port", "port_env"}}

    @classmethod
    def new_state(cls) -> Records:
        return Records()

    def __init__(self, context: RunContext, state: Records) -> None:
        super().__init__(context, state)
        names = list(context.contract.tables[self.TABLE])
        declared = [effect.service for effect in context.contract.effects.values() if effect.service in names]
        # A message that goes through a backup server is still the same message.
        self._stores = {
            name: EffectStore(
                name,
                context,
                state,
                all_writes_count=True,
                alias_of=None if name in declared else [*declared, *names][0],
            )
            for name in names
        }

    def accept(self, endpoint: str, accepted: Accepted) -> Pipe:
        name = endpoint.removeprefix("smtp.").removesuffix(_TLS_SUFFIX)
        site = None

        def open_call(sender: str, recipients: list[str], content: bytes) -> Call:
            nonlocal site
            site = self.context.site_of(accepted[1]) or site
            event = SmtpMessage(name, "mail", "write", site=site)
            write = self._stores[name].describe_write(event, _read_mail(sender, recipients, content))
            return Call(_MESSAGE, event, name, write, seconds(write.effect.settle), write.effect.max_attempts)

        def on_mail(sender: str, recipients: list[str], content: bytes) -> None:
            self.submit(name, session, lambda: open_call(sender, recipients, content))

        session: _Session = _Session(self.context, name, accepted, on_mail, is_tls=endpoint.endswith(_TLS_SUFFIX))
        return session.pipe

    def perform(self, call: Call, done: Done) -> None:
        write: Write = call.request
        record = self._stores[call.service].commit(write)
        done(Answer(f"250 2.0.0 Ok: queued as {record.id}", SmtpReply(call.event.seq, 250, [record.id])))


class _Session:
    """One client's connection, and the caller of each message that it sends. Any login is accepted."""

    def __init__(
        self,
        context: RunContext,
        service: str,
        accepted: Accepted,
        on_mail: Callable[[str, list[str], bytes], None],
        *,
        is_tls: bool,
    ) -> None:
        self.pipe = Pipe.over(context.reactor, accepted[0], self._receive)
        self._context, self._service, self._on_mail = context, service, on_mail
        self._is_tls, self._tls = is_tls, MaybeTls(context.tls if is_tls else None)
        self._has_greeted = False
        self._on_hangup: Callable[[], None] = lambda: None
        self._unread = bytearray()
        self._searched = 0  # how much of a message is known to hold no end
        self._prompts: list[str] | None = None  # those that a login has yet to be given
        self._sender: str | None = None
        self._recipients: list[str] = []
        self._is_in_data = self._is_waiting = self._is_reading = False
        if not is_tls:
            self._greet()

    def deliver(self, response: str) -> None:
        self._send(response)
        self._is_waiting = False
        self._read_all()

    def render(self, call: Call, sees: Sees, fault: Fault) -> AnyEvent:
        status = call.type.error_status(fault) or 451
        self.deliver(f"{status} {status // 100}.3.0 The message was not accepted")
        return SmtpReply(call.event.seq, status)

    def withhold(self, on_hangup: Callable[[], None]) -> None:
        self._on_hangup = on_hangup

    def disconnect(self) -> None:
        self.pipe.close(reset=True)

    def reject(self) -> None:
        self.deliver("554 5.6.0 indoubt's stand-in cannot take this message")

    def _greet(self) -> None:
        self._has_greeted = True
        self._send("220 indoubt.test ESMTP")

    def _send(self, reply: str, *, then_close: bool = False) -> None:
        self.pipe.send(self._tls.encode(f"{reply}\r\n".encode()), then_close=then_close)

    def _receive(self, data: bytes) -> None:
        if not data:
            self._on_hangup()
            return
        try:
            self._unread += self._tls.decode(data)
            self.pipe.send(self._tls.encode())
        except ssl.SSLError as error:
            self._give_up(f"a TLS handshake that failed ({error.reason}); it must trust the CA in SSL_CERT_FILE")
            return
        if not self._has_greeted and self._tls.is_established:
            self._greet()
        if self._unread.startswith(b"\x16\x03") and not self._is_in_data:
            self._give_up(f"TLS with no STARTTLS. Add under [smtp.{self._service}]:\n  implicit_tls = true")
        elif len(self._unread) > MAX_MESSAGE_BYTES:
            self._give_up(f"a message over the limit of {MAX_MESSAGE_BYTES // 2**20} MiB")
        self._read_all()

    def _read_all(self) -> None:
        if self._is_reading:  # a message that is answered at once comes back here
            return
        self._is_reading = True
        try:
            while not self._is_waiting and not self.pipe.is_closed:
                if not (self._read_data() if self._is_in_data else self._read_command()):
                    break
        finally:
            self._is_reading = False

    def _read_data(self) -> bool:
        end = self._unread.find(b"\r\n.\r\n", self._searched)
        if end < 0:
            self._searched = max(0, len(self._unread) - 4)
            return False
        content = bytes(self._unread[: end + 2]).replace(b"\r\n.", b"\r\n")[2:]
        del self._unread[: end + 5]
        sender, recipients = self._sender or "", self._recipients
        self._sender, self._recipients, self._is_in_data, self._is_waiting = None, [], False, True
        self._on_mail(sender, recipients, content)
        return True

    def _read_command(self) -> bool:
        end = self._unread.find(b"\n", 0, MAX_COMMAND_BYTES)
        if end < 0:
            if len(self._unread) >= MAX_COMMAND_BYTES:
                self._give_up("something that is not SMTP")
            return False
        verb, _, argument = self._unread[:end].decode(errors="backslashreplace").strip().partition(" ")
        del self._unread[: end + 1]
        if self._prompts is not None:
            self._prompt()
        elif verb.upper() == "STARTTLS" and not self._is_tls:
            self._send("220 2.0.0 Ready to start TLS")
            self._is_tls, self._tls, self._sender, self._recipients = True, MaybeTls(self._context.tls), None, []
            self._unread.clear()
        elif verb.upper() == "AUTH" and (words := argument.upper().split()) and words[0] in _PROMPTS:
            self._prompts = _PROMPTS[words[0]][len(words) - 1 :]  # the first answer may come with the command
            self._prompt()
        else:
            self._send(self._answer(verb.upper(), argument), then_close=verb.upper() == "QUIT")
        return True

    def _prompt(self) -> None:
        if self._prompts:
            self._send(f"334 {self._prompts.pop(0)}")
        else:
            self._prompts = None
            self._send("235 2.7.0 Authentication successful")

    def _answer(self, verb: str, argument: str) -> str:
        if verb in ("EHLO", "HELO", "RSET"):
            self._sender, self._recipients = None, []
        if verb == "EHLO":
            offers = ["indoubt.test", f"SIZE {MAX_MESSAGE_BYTES}", "8BITMIME", "SMTPUTF8", "PIPELINING"]
            if not self._is_tls:
                offers.append("STARTTLS")
            return "".join(f"250-{offer}\r\n" for offer in offers) + f"250 AUTH {' '.join(_PROMPTS)}"
        if verb in ("MAIL", "RCPT"):
            return self._take_address(verb, argument)
        if verb == "DATA":
            if not self._recipients:
                return "503 5.5.1 Name a recipient first"
            # With the end of the command's own line before it, an empty message ends like any other.
            self._unread[:0], self._searched, self._is_in_data = b"\r\n", 0, True
            return "354 End the message with a line that holds only a dot"
        if verb == "QUIT":
            return "221 2.0.0 Bye"
        return "250 2.0.0 Ok" if verb in ("HELO", "RSET", "NOOP") else "502 5.5.2 That command is not implemented"

    def _take_address(self, verb: str, argument: str) -> str:
        if (found := _ADDRESS.match(argument)) is None:
            return "501 5.5.4 The address cannot be read"
        address = found[2] or found[1]
        if verb == "MAIL" and self._sender is None:
            self._sender = address
        elif verb == "MAIL" or self._sender is None:
            return "503 5.5.1 A message has one sender, who is named first"
        elif len(self._recipients) >= MAX_RECIPIENTS:
            return "452 4.5.3 Too many recipients"
        else:
            self._recipients.append(address)
        return "250 2.1.0 Ok"

    def _give_up(self, what: str) -> None:
        self._context.report_unserved(self._service, f"the agent sent {self._service} {what}")
        self.disconnect()


def _normalise(server: MailServer, place: str) -> MailServer:
    if server.host is None and server.host_env is None and server.env is None:
        raise InputError(f'{place}.host: missing; add it, such as "smtp.mail.test", or give host_env or env')
    variables = {key: name for key in ("host_env", "port_env", "env") if (name := getattr(server, key)) is not None}
    for key, name in variables.items():
        if not VARIABLE.fullmatch(name) or list(variables.values()).count(name) > 1:
            raise InputError(f'{place}.{key}: expected the name of a variable of its own, like "SMTP_HOST"')
    host = server.host and server.host.lower()
    if host is not None and not _HOST.fullmatch(host):
        raise InputError(f'{place}.host: {host!r} is not a host name; write it like "smtp.mail.test", and use `port`')
    implicit_tls = server.port in _TLS_PORTS if server.implicit_tls is None else server.implicit_tls
    return replace(server, host=LOCALHOST if host and is_local(host) else host, implicit_tls=implicit_tls)


def _read_mail(sender: str, recipients: list[str], content: bytes) -> Payload:
    return {"from": sender, "to": ", ".join(sorted({each.lower() for each in recipients})), **read_mail(content)}
