"""TLS clients: they trust the stand-ins whatever CA bundle they bring, and parse that bundle only if they need it."""

from __future__ import annotations

import os
from fnmatch import fnmatchcase
from typing import Any


def trust_authority(ssl: Any, authority: str) -> None:
    def trusting(wrap: Any) -> Any:
        def trust_and_wrap(context: Any, *args: Any, **options: Any) -> Any:
            if not vars(context).get("_indoubt_trusts"):
                ssl._SSLContext.load_verify_locations(context, authority)
                vars(context)["_indoubt_trusts"] = True
            return wrap(context, *args, **options)

        return trust_and_wrap

    for name in ("_wrap_socket", "_wrap_bio"):
        setattr(ssl.SSLContext, name, trusting(getattr(ssl.SSLContext, name)))


def defer_certificate_loading(ssl: Any, stood_in: list[str]) -> None:
    """Every new HTTP client parses the whole bundle, though most never reach a host that it vouches for."""
    kind = ssl.SSLContext

    def is_stood_in(host: object) -> bool:
        return isinstance(host, str) and any(fnmatchcase(host, pattern) for pattern in stood_in)

    def deferred(load: Any) -> Any:
        def remember(context: Any, *args: Any, **options: Any) -> None:
            file = args[0] if args else options.get("cafile")
            if file is not None and not os.path.isfile(file):
                load(context, *args, **options)  # raises now, where the agent expects it
            vars(context).setdefault("_indoubt_loads", []).append((load, args, options))

        return remember

    def after_loading(use: Any) -> Any:
        def load_and_use(context: Any, *args: Any, **options: Any) -> Any:
            if not any(is_stood_in(given) for given in (*args, *options.values())):
                # Loading twice is harmless, so racing threads need no lock.
                for load, load_args, load_options in vars(context).get("_indoubt_loads", ()):
                    load(context, *load_args, **load_options)
                vars(context).pop("_indoubt_loads", None)
            return use(context, *args, **options)

        return load_and_use

    for name in ("load_verify_locations", "set_default_verify_paths"):
        setattr(kind, name, deferred(getattr(kind, name)))
    for name in ("_wrap_socket", "_wrap_bio", "get_ca_certs", "cert_store_stats"):
        setattr(kind, name, after_loading(getattr(kind, name)))
