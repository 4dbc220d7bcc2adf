"""Runs schedules on a Dask cluster. Dask runs again whatever a lost worker was doing."""

import os
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import msgspec
from distributed import Client, KilledWorker
from distributed.comm.addressing import get_address_host

from indoubt.common.inputs import InputError
from indoubt.history.schedule import Schedule
from indoubt.tester.errors import CannotStartError
from indoubt.tester.executors.local import Result
from indoubt.tester.explorer import cluster_worker

CONNECT_SECONDS = 10
WORKER_SECONDS = 120

MAX_BATCH = 200

_QUEUED_PER_THREAD = 2
_BATCHES_PER_THREAD = 4  # of what is left, so that the last ones are small and all threads end together

_decode = msgspec.msgpack.Decoder(list[Result]).decode


def connect(address: str) -> Any:
    try:
        get_address_host(address)  # a Client that fails on this would hang the exit for 20 seconds
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"--cluster: no Dask scheduler can be used at {address}: {error}") from None


class ClusterRuns:
    def __init__(self, client: Any, kit: cluster_worker.Kit) -> None:
        self._client, self._id = client, os.urandom(8).hex()
        try:
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError:
            raise InputError(f"--cluster: no worker joined within {WORKER_SECONDS} seconds") from None
        with warnings.catch_warnings():
            # As a task, which the scheduler keeps. Scattered data would be lost with the workers that hold it.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._kit = client.submit(bytes, pickle.dumps(kit), key=f"kit-{self._id}")

    def run(self, schedules: Sequence[Schedule], *, saves: bool) -> Iterator[tuple[int, Result]]:
        """A task costs the scheduler as much as a quick run does, so each is a batch. Neighbours share a parent."""
        handed_out, running = 0, dict[Any, int]()
        finished: SimpleQueue[Any] = SimpleQueue()
        while handed_out < len(schedules) or running:
            threads = max(1, sum(self._client.nthreads().values()))  # workers come and go
            while handed_out < len(schedules) and len(running) < _QUEUED_PER_THREAD * threads:
                size = min(MAX_BATCH, 1 + (len(schedules) - handed_out) // (_BATCHES_PER_THREAD * threads))
                order = msgspec.json.encode((self._id, schedules[handed_out : handed_out + size], saves))
                future = self._client.submit(cluster_worker.run, order, kit=self._kit, pure=False, retries=2)
                future.add_done_callback(finished.put)
                running[future], handed_out = handed_out, handed_out + size
            done = [finished.get(), *(finished.get() for _ in range(finished.qsize()))]
            for future, data in zip(done, self._gather(done), strict=True):
                yield from enumerate(_decode(data), running.pop(future))

    def close(self) -> None:
        with suppress(Exception):  # a worker that does not hear this cleans up once it is idle
            self._client.run(cluster_worker.close, self._id, on_error="ignore")

    def _gather(self, futures: list[Any]) -> list[bytes]:
        try:
            return list(self._client.gather(futures))
        except CannotStartError as error:
            raise CannotStartError(f"on the cluster, {error}") from None
        except KilledWorker:
            raise CannotStartError("one batch of schedules was on every cluster worker that died") from None
        except Exception as error:
            raise CannotStartError(f"the cluster failed ({error!r}). Run the check again to resume it") from error
