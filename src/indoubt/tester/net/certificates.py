"""A certificate authority that lasts for one check, so that the stand-ins can answer for any host."""

import ssl
import threading
from pathlib import Path


class Authority:
    def __init__(self, folder: Path, *, also_system: bool) -> None:
        import trustme  # it loads cryptography, which most checks never need

        self._issuer = trustme.CA()
        self._lock = threading.Lock()
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._front.sni_callback = self._choose
        system = ssl.get_default_verify_paths().cafile if also_system else None
        self.file = folder / "authority.pem"
        self.file.write_bytes(self._issuer.cert_pem.bytes() + (Path(system).read_bytes() if system else b""))

    def context(self) -> ssl.SSLContext:
        return self._front

    def _choose(self, session: ssl.SSLObject | ssl.SSLSocket, host: str | None, _: object) -> None:
        name = host or "localhost"
        with self._lock:
            if name not in self._contexts:
                self._contexts[name] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                self._contexts[name].num_tickets = 0
                self._issuer.issue_cert(name).configure_cert(self._contexts[name])
        session.context = self._contexts[name]
