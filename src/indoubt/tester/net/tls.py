"""TLS for the stand-ins, under a certificate authority that lasts for one check."""

import ssl
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

lazy import trustme
lazy from cryptography import x509
lazy from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

_TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "DENO_CERT"),
)
_TLS_HANDSHAKE = b"\x16"


class Authority:
    """Issues a certificate for whatever host a client asks for."""

    def __init__(self, folder: Path, *, also_system: bool) -> None:
        self._issuer = trustme.CA()
        self._lock = threading.Lock()
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._front.sni_callback = self._choose
        system = ssl.get_default_verify_paths().cafile if also_system else None
        self.file = folder / "authority.pem"
        self.file.write_bytes(self._issuer.cert_pem.bytes() + (Path(system).read_bytes() if system else b""))
        with warnings.catch_warnings(action="ignore"):  # about the system's older certificates
            trusted = [
                pkcs12.PKCS12Certificate(each, None) for each in x509.load_pem_x509_certificates(self.file.read_bytes())
            ]
        self._java_file = folder / "authority.p12"
        self._java_file.write_bytes(pkcs12.serialize_java_truststore(trusted, NoEncryption()))

    def trust_variables(self, others: dict[str, str]) -> dict[str, str]:
        java = f"{others.get('JAVA_TOOL_OPTIONS', '')} -Djavax.net.ssl.trustStore={self._java_file}"
        return dict.fromkeys(_TRUST_VARIABLES, str(self.file)) | {"JAVA_TOOL_OPTIONS": java.strip()}

    def context(self) -> ssl.SSLContext:
        return self._front

    def _choose(self, session: ssl.SSLObject | ssl.SSLSocket, host: str | None, _: object) -> None:
        name = host or "127.0.0.1"  # a client names no host when it has dialled an address
        with self._lock:
            if name not in self._contexts:
                self._contexts[name] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                self._contexts[name].num_tickets = 0
                self._issuer.issue_cert(name).configure_cert(self._contexts[name])
        session.context = self._contexts[name]


class MaybeTls:
    """Speaks TLS if the client's first byte does."""

    def __init__(self, context: Callable[[], ssl.SSLContext] | None) -> None:
        self._context = context
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session: ssl.SSLObject | None = None

    @property
    def is_established(self) -> bool:
        """Whether the handshake is over, so that the server may speak first."""
        return self._session is not None and self._session.version() is not None

    def decode(self, data: bytes) -> bytes:
        """Raises ssl.SSLError. Follow it with `encode`, which gives out the handshake's own messages."""
        if self._context is not None and data[:1] == _TLS_HANDSHAKE:
            self._session = self._context().wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._context = None
        if self._session is None:
            return data
        self._incoming.write(data)
        plain = bytearray()
        with suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while part := self._session.read(1 << 16):
                plain += part
        return bytes(plain)

    def encode(self, data: bytes = b"") -> bytes:
        if self._session is None:
            return data
        if data:
            self._session.write(data)
        return self._outgoing.read()
