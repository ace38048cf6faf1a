"""torch's elastic agent, which restarts a job's ranks, on top of our forked processes."""

from typing import Any

from torch._C._distributed_c10d import HashStore
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events.api import Event, EventSource
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from shardtrain.launch.failures import Failure
from shardtrain.launch.local.client import Request
from shardtrain.launch.local.supervisor import Attempt, Caller


def run_with_restarts(request: Request, caller: Caller) -> Failure | bytes:
    agent = _Agent(request, caller)
    agent.run()
    return agent.outcome


class _Alone(StaticTCPRendezvous):
    """With no other agent to meet, it needs no socket, and no thread to serve one."""

    def __init__(self) -> None:
        super().__init__("127.0.0.1", 0, rank=0, world_size=1, run_id="shardtrain", timeout=0)

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(self.master_addr, self.master_port))


class _Agent(SimpleElasticAgent):
    outcome: Failure | bytes

    def __init__(self, request: Request, caller: Caller) -> None:
        job = request.job
        spec = WorkerSpec(
            role="default",
            local_world_size=job.world_size,
            rdzv_handler=_Alone(),
            entrypoint=job.target,
            max_restarts=job.max_restarts,
            monitor_interval=1e-3,
        )
        super().__init__(spec)
        self._request = request
        self._caller = caller
        self._attempt: Attempt | None = None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        limit = worker_group.spec.max_restarts
        restarts = limit - self._remaining_restarts
        if restarts and isinstance(self.outcome, Failure):
            self._caller.warn(f"Restart {restarts} of {limit}: {self.outcome.message.splitlines()[0]}")
        self._attempt = Attempt(self._request, self._caller, restarts)
        return dict(enumerate(self._attempt.start()))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        assert self._attempt is not None
        self.outcome = self._attempt.wait()
        if not isinstance(self.outcome, Failure):
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(range(len(worker_group.workers))))
        if not self.outcome.retry or self._attempt.stop_signal:
            self._remaining_restarts = 0
        return RunResult(WorkerState.FAILED)

    def _stop_workers(self, *args: Any, **kwargs: Any) -> None:
        if self._attempt is not None:
            self._attempt.close()
            self._attempt = None

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._stop_workers()

    def _construct_event(self, state: str, source: EventSource, *args: Any, **kwargs: Any) -> Event:
        """torch's own looks this host up in DNS, which can take seconds, for an event that nobody reads."""
        return Event(state, source)
