"""A mail message as a payload, whether it came over SMTP or inside a request."""

lazy import email.policy

from indoubt.tester.boundaries.payload import Payload, digest
from indoubt.tester.errors import UnservedError


def read_mail(content: bytes, headers: tuple[str, ...] = ("subject",)) -> Payload:
    """What its reader would see. The date and the MIME boundaries are new on every attempt."""
    try:
        message = email.message_from_bytes(content, policy=email.policy.default)
        payload: Payload = {
            name.replace("-", "_"): str(message.get(name, "")).encode(errors="backslashreplace").decode()
            for name in headers
        }
        for part in message.walk():
            if not isinstance(body := part.get_payload(decode=True), bytes):
                continue
            name = {"text/plain": "text", "text/html": "html"}.get(part.get_content_type())
            text = body.decode(errors="backslashreplace")
            if name is None or name in payload or part.is_attachment():
                payload.setdefault("attachments", []).append(digest(text))
            else:
                payload[name] = text.replace("\r\n", "\n").strip()
    except (ValueError, LookupError, AttributeError, RecursionError) as error:
        raise UnservedError(f"the agent sent a message that cannot be read: {type(error).__name__}") from None
    return payload
