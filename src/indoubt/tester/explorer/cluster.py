"""Runs schedules on a Dask cluster. Dask runs again whatever a lost worker was doing."""

import os
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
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

_QUEUED_PER_THREAD = 4
_RESULTS_PER_SURVEY = 200

_decode = msgspec.json.Decoder(Result).decode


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
        """In batches both ways, since a call to the scheduler costs far more than one more task in it."""
        waiting, running = iter(range(len(schedules))), dict[Any, int]()
        finished: SimpleQueue[Any] = SimpleQueue()
        room = since_survey = 0
        while True:
            if not room or since_survey > _RESULTS_PER_SURVEY:  # workers come and go
                room, since_survey = _QUEUED_PER_THREAD * max(1, sum(self._client.nthreads().values())), 0
            if len(running) <= room // 2 and (positions := list(islice(waiting, room - len(running)))):
                orders = [msgspec.json.encode((self._id, schedules[position], saves)) for position in positions]
                futures = self._client.map(cluster_worker.run, orders, kit=self._kit, pure=False, retries=2)
                for future, position in zip(futures, positions, strict=True):
                    running[future] = position
                    future.add_done_callback(finished.put)
            if not running:
                return
            done = [finished.get(), *(finished.get() for _ in range(finished.qsize()))]
            since_survey += len(done)
            for future, data in zip(done, self._gather(done), strict=True):
                yield running.pop(future), _decode(data)

    def close(self) -> None:
        with suppress(Exception):  # a worker that does not hear this cleans up once it is idle
            self._client.run(cluster_worker.close, self._id, on_error="ignore")

    def _gather(self, futures: list[Any]) -> list[bytes]:
        try:
            return list(self._client.gather(futures))
        except CannotStartError as error:
            raise CannotStartError(f"on the cluster, {error}") from None
        except KilledWorker:
            raise CannotStartError("one schedule was on every cluster worker that died") from None
        except Exception as error:
            raise CannotStartError(f"the cluster failed ({error!r}). Run the check again to resume it") from error
