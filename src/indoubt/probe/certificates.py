"""Every new HTTP client parses the whole CA bundle, though most never speak TLS. Put it off until one does."""

from __future__ import annotations

import os
import ssl
from typing import Any


def defer_certificate_loading() -> None:
    kind: Any = ssl.SSLContext

    def deferred(load: Any) -> Any:
        def remember(context: Any, *args: Any, **options: Any) -> None:
            file = args[0] if args else options.get("cafile")
            if file is not None and not os.path.isfile(file):
                load(context, *args, **options)  # raises now, where the agent expects it
            vars(context).setdefault("_indoubt_loads", []).append((load, args, options))

        return remember

    def after_loading(use: Any) -> Any:
        def load_and_use(context: Any, *args: Any, **options: Any) -> Any:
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
