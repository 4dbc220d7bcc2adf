"""Prometheus metrics. A job's label is `name`, since Prometheus keeps `job` for itself."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from indoubt.server.alerts import OUTBOXES
from indoubt.server.routes import READERS, RequestContext, Routes
from indoubt.server.service import Service
from indoubt.watch.rules import HEALTHY

routes = Routes()


class _Collector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        receipt_store, audit = self._service.receipt_store, self._service.audit()
        states = GaugeMetricFamily("indoubt_job_state", "1 for the state that a job is in.", labels=["name", "state"])
        for job in audit.jobs:
            states.add_metric([job.job, job.state], 1)
        yield states
        for name, meaning, values in (
            ("healthy", "1 if a job is OK or not due.", [job.state in HEALTHY for job in audit.jobs]),
            ("missed_dues", "Dues that are missed.", [job.missed_dues for job in audit.jobs]),
            ("next_due_timestamp_seconds", "When a job is due.", [job.next_due for job in audit.jobs]),
            ("last_receipt_timestamp_seconds", "When a job last ended.", [job.last_receipt for job in audit.jobs]),
        ):
            gauge = GaugeMetricFamily(f"indoubt_job_{name}", meaning, labels=["name"])
            for job, value in zip(audit.jobs, values, strict=True):
                if value is not None:
                    gauge.add_metric([job.job], float(value))
            yield gauge
        unsent = sum(outbox.sending is not None for outbox in receipt_store.documents(OUTBOXES).values())
        yield GaugeMetricFamily("indoubt_effects_in_doubt", "Effects in doubt.", len(receipt_store.effects_in_doubt()))
        yield GaugeMetricFamily("indoubt_alerts_unsent", "Targets that have not taken their last alert.", unsent)
        last_audit = audit.previous_audit or 0
        yield GaugeMetricFamily("indoubt_last_audit_timestamp_seconds", "The watcher's own last receipt.", last_audit)
        answers = CounterMetricFamily("indoubt_requests", "Requests to this server.", labels=["route", "status"])
        for (path, status), number in dict(self._service.answers).items():
            answers.add_metric([path.partition("/{")[0], str(status)], number)
        yield answers


@routes.add("GET /metrics", READERS)
def metrics(context: RequestContext) -> Response:
    """Metrics in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Collector(context.service))
    return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")
