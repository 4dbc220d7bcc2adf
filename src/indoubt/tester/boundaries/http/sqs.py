"""SQS's queues: a message that is received and not deleted comes again when its visibility timeout has passed."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from indoubt.history.events import HttpReply, HttpRequest
from indoubt.tester.boundaries.effect_store import Write
from indoubt.tester.boundaries.http.profile_requests import as_meant
from indoubt.tester.boundaries.http.profile_stand_in import Asked, ProfileStandIn
from indoubt.tester.boundaries.http.state import Queue, QueuedMessage
from indoubt.tester.boundaries.payload import Payload, read_payload
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.errors import UnservedError
from indoubt.tester.net.http_server import Request, Response

_MOST_MESSAGES = 10
_ON_RECEIVED = ("DeleteMessage", "ChangeMessageVisibility")


class SqsStandIn(ProfileStandIn):
    """Sending a message is an effect. Deleting one is not: it only ends the job's deliveries."""

    def open(self, request: Request, site: str | None) -> Call:
        call = super().open(request, site)
        is_undeclared = isinstance(call.request, Asked) and call.request.write is None
        if is_undeclared and isinstance(call.event, HttpRequest) and _action(call.request).startswith(_ON_RECEIVED):
            call.event.role = "acknowledge"
        return call

    def find_wait(self, request: Request) -> float | None:
        if as_meant(self._profile, request).path != "/ReceiveMessage":
            return None
        try:
            payload = read_payload(request)
        except UnservedError:  # which the call itself will report
            return None
        queue = self._queue_to_read(payload)
        if any(self._visible(queue)):
            return None
        returns = [message.visible_at - self._now for message in queue.messages if message.visible_at > self._now]
        return min([_number(payload.get("WaitTimeSeconds"), queue.wait_seconds), *returns])

    def answer(self, call: Call) -> Answer:
        asked = call.request
        if not isinstance(asked, Asked) or asked.event.route in self._service.replies:
            return super().answer(call)
        action, payload = _action(asked), asked.payload
        if action == "ReceiveMessage":
            return self._answer(asked, self._receive(payload))
        if action.startswith(_ON_RECEIVED):
            for entry in payload.get("Entries") or [payload]:
                self._change(self._queue(payload), entry, deletes=action.startswith("Delete"))
            done = [{"Id": entry.get("Id")} for entry in payload.get("Entries", ())]
            answer = self._answer(asked, {"Successful": done, "Failed": []} if action.endswith("Batch") else {})
            return answer if asked.write is None else super().answer(call)
        if action == "GetQueueAttributes":
            return self._answer(asked, {"Attributes": self._attributes(payload)})
        if action in ("CreateQueue", "SetQueueAttributes"):
            _configure(self._queue(payload), payload.get("Attributes") or {})
        return super().answer(call)

    def apply(self, asked: Asked, write: Write) -> tuple[Response, list[str], bool]:
        applied = super().apply(asked, write)
        if applied[2] and _action(asked).startswith("SendMessage"):
            for number, entry in enumerate(asked.payload.get("Entries") or [asked.payload]):
                message = QueuedMessage(f"{applied[1][0]}-{number}" if number else applied[1][0], entry)
                message.visible_at = self._now + delay if (delay := _number(entry.get("DelaySeconds"), 0)) else 0.0
                self._queue(asked.payload).messages.append(message)
        return applied

    @property
    def _now(self) -> float:
        return self.store.context.journal.now()

    def _queue(self, payload: Payload) -> Queue:
        name = str(payload.get("QueueUrl") or payload.get("QueueName")).rpartition("/")[2]
        return self._state.queues.setdefault(name, Queue(name))

    def _queue_to_read(self, payload: Payload) -> Queue:
        """The first that is read holds the contract's `existing` messages."""
        is_first, queue = not any(each.was_read for each in self._state.queues.values()), self._queue(payload)
        for number, given in enumerate(self._service.existing.get("received", ()) if is_first else ()):
            made_up = self._made_up(f"received {number}")["new"]["uuid"]
            fields = {"MessageBody": given.get("Body", "A job"), "MessageAttributes": given.get("MessageAttributes")}
            queue.messages.append(QueuedMessage(given.get("MessageId", made_up), fields))
        if is_first and not queue.messages:
            self.store.context.observations.empty_lists.append((self.store.service, "received", False))
        queue.was_read = True
        return queue

    def _visible(self, queue: Queue) -> Iterator[QueuedMessage]:
        held_groups = set()
        for message in list(queue.messages):
            group = message.fields.get("MessageGroupId") if queue.name.endswith(".fifo") else None
            if message.visible_at > self._now:
                held_groups.add(group)
            elif queue.most_receives is not None and message.receives >= queue.most_receives:
                queue.messages.remove(message)
                queue.dead_letters += 1
            elif group is None or group not in held_groups:
                yield message

    def _receive(self, payload: Payload) -> Payload:
        queue = self._queue_to_read(payload)
        most = min(int(_number(payload.get("MaxNumberOfMessages"), 1)), _MOST_MESSAGES)
        messages = list(self._visible(queue))[:most]
        for message in messages:
            message.receives += 1
            message.visible_at = self._now + _number(payload.get("VisibilityTimeout"), queue.visibility_seconds)
        return {"Messages": list(map(_as_received, messages))} if messages else {}

    def _change(self, queue: Queue, entry: Payload, *, deletes: bool) -> None:
        handle = str(entry.get("ReceiptHandle"))
        for message in [each for each in queue.messages if each.id == handle.rpartition(" ")[0]]:
            if deletes:
                queue.messages.remove(message)
            else:
                message.visible_at = self._now + _number(entry.get("VisibilityTimeout"), 0)

    def _attributes(self, payload: Payload) -> dict[str, str]:
        queue = self._queue_to_read(payload)
        visible = len(list(self._visible(queue)))
        return {
            "QueueArn": f"arn:aws:sqs:us-east-1:123456789012:{queue.name}",
            "ApproximateNumberOfMessages": str(visible),
            "ApproximateNumberOfMessagesNotVisible": str(len(queue.messages) - visible),
            "VisibilityTimeout": f"{queue.visibility_seconds:g}",
        }

    def _answer(self, asked: Asked, body: Payload) -> Answer:
        return Answer(Response.json(200, body, dict(self._profile.headers)), HttpReply(asked.event.seq, 200))


def _action(asked: Asked) -> str:
    return asked.request.path.removeprefix("/")


def _number(value: Any, usual: float) -> float:
    try:
        return float(value)
    except TypeError, ValueError:
        return usual


def _configure(queue: Queue, attributes: Payload) -> None:
    queue.visibility_seconds = _number(attributes.get("VisibilityTimeout"), queue.visibility_seconds)
    queue.wait_seconds = _number(attributes.get("ReceiveMessageWaitTimeSeconds"), queue.wait_seconds)
    with suppress(KeyError, TypeError, ValueError):
        queue.most_receives = int(json.loads(attributes["RedrivePolicy"])["maxReceiveCount"])


def _as_received(message: QueuedMessage) -> Payload:
    given = message.fields.get("MessageBody")
    body = given if isinstance(given, str) else json.dumps(given)
    received = {
        "MessageId": message.id,
        "ReceiptHandle": f"{message.id} {message.receives}",
        "Body": body,
        "MD5OfBody": hashlib.md5(body.encode(), usedforsecurity=False).hexdigest(),
        "Attributes": {"ApproximateReceiveCount": str(message.receives)},
        "MessageAttributes": message.fields.get("MessageAttributes"),
    }
    return {name: value for name, value in received.items() if value is not None}
