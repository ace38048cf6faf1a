"""The control channel: a plain TCP connection from each given rank to rank 0.

Collectives cannot carry news of a failure, since they are what hangs. These sockets can, and they close
the moment a rank dies, on any back end.
"""

import fcntl
import ipaddress
import json
import logging
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.distributed as dist

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.launch.external.agent_notes import AgentNotes
from shardtrain.launch.external.environment import GivenRanks
from shardtrain.launch.host import raise_open_file_limit
from shardtrain.launch.store import open_store
from shardtrain.launch.worker import loopback_interface

logger = logging.getLogger(__name__)

JOIN_SECONDS = 600.0
LOST = object()
"""Arrives in place of a message from a rank that is gone."""

_SIOCGIFADDR = 0x8915


@cache
def join(given: GivenRanks) -> "ControlChannel":
    """Connects once for all the jobs of this process."""
    raise_open_file_limit(given.world_size)
    try:
        return ControlChannel(given)
    except (OSError, dist.DistError) as error:
        raise Refusal(
            f"Rank {given.rank} could not meet the other ranks at {given.address}:{given.port} "
            f"({str(error).splitlines()[0]}). Check that all {given.world_size} have started, that "
            "MASTER_ADDR is an address of rank 0's host that all reach, and that MASTER_PORT is free."
        ) from error


class ControlChannel:
    def __init__(self, given: GivenRanks) -> None:
        self.rank = given.rank
        self.round = 0
        self.peers: dict[int, Connection] = {}
        self._given = given
        self._addresses: list[str] = []
        self._agreements: Counter[str] = Counter()
        self._host = "127.0.0.1" if given.one_host or given.address == "localhost" else given.address
        self._store = self._open_store()
        # torchrun keeps its store over a restart. A fresh token keeps the dead ranks' keys out of sight.
        self._token = self._accept_peers() if self.rank == 0 else self._connect_to_rank_0()
        # An agent that has just joined knows of no earlier start.
        self._notes = AgentNotes()
        self.restarts: int = max(self.share(max(given.restarts, self._notes.restarts)))

    def store(self) -> dist.Store:
        return dist.PrefixStore(f"shardtrain/{self._token}/{self.round}", self._store)

    def send(self, message: Any) -> None:
        """From rank 0 to all others, or from another to rank 0."""
        for connection in self.peers.values():
            with suppress(OSError):  # `receive` reports the loss.
                connection.send_bytes(json.dumps([self.round, message]).encode())

    def receive(self, ranks: Iterable[int], seconds: float) -> dict[int, Any]:
        """The next message of this round from each of `ranks` that has sent one."""
        senders: dict[Any, int] = {self.peers[rank]: rank for rank in ranks}
        messages = {}
        for rank in map(senders.__getitem__, wait(list(senders), seconds)):
            try:
                sent_in, message = json.loads(self.peers[rank].recv_bytes())
            except (EOFError, OSError):
                sent_in, message = self.round, LOST
            if sent_in == self.round:
                messages[rank] = message
        return messages

    def share(self, value: Any) -> list[Any]:
        """Every rank's value. It waits for as long as the others live: one may be tokenizing for hours."""
        self.round += 1
        if self.rank != 0:
            self.send(value)
        heard: dict[int, Any] = {}
        while missing := self.peers.keys() - heard.keys():
            heard |= self.receive(missing, 1)
            for rank in (rank for rank, message in heard.items() if message is LOST):
                self.close()
                raise ShardtrainError(f"Rank {rank} ended before the job began. Look at its host's output.")
        if self.rank != 0:
            return list(heard[0])
        values = [value, *(heard[rank] for rank in sorted(heard))]
        self.send(values)
        return values

    def agree(self, key: str, value: str) -> str:
        self._agreements[key] += 1
        name = f"{key} {self._agreements[key]}"
        offers, noted = zip(
            *self.share([value, self._notes.get(name) if self.restarts else None]), strict=True
        )
        first_try = next((one for one in noted if one is not None), offers[0])
        self._notes.set(name, first_try)
        return str(first_try or offers[0])

    def interface(self) -> str | None:
        """The network interface on which the ranks have reached each other. Every rank must call it.

        Left to itself gloo goes by the host's name, which many systems resolve to loopback.
        """
        mine = next((address for address in self._addresses if not _is_loopback(address)), None)
        of_rank_0 = self.share(mine)[0]
        if not (address := mine or of_rank_0):
            return loopback_interface()
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                with suppress(OSError):
                    answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                    if socket.inet_ntoa(answer[20:24]) == address:
                        return name
        return None

    def close(self) -> None:
        """Lets every rank know that this one is gone."""
        for connection in self.peers.values():
            with socket.socket(fileno=os.dup(connection.fileno())) as link, suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _listen(self, port: int) -> socket.socket:
        """On the one address that the other ranks connect to."""
        found = socket.getaddrinfo(self._host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda one: (_is_loopback(str(one[4][0])), one[0]))
        if _is_loopback(str(address[0])) and not _is_loopback(self._host) and not port:
            logger.warning(
                f"On this host {self._host} means {address[0]}, which no other host can reach. "
                "If ranks run elsewhere, set MASTER_ADDR to the IP address at which they reach this one."
            )
        return socket.create_server(address, family=family, backlog=4096)

    def _open_store(self) -> dist.Store:
        serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        listener = self._listen(self._given.port) if serves else None
        return open_store(self._host, self._given.port, timedelta(seconds=JOIN_SECONDS), listener)

    def _accept_peers(self) -> str:
        token = secrets.token_hex(16)
        with self._listen(0) as listener:
            listener.settimeout(JOIN_SECONDS)
            self._store.set("shardtrain/control", f"{listener.getsockname()[1]} {token}")
            while len(self.peers) < self._given.world_size - 1:
                link, _ = listener.accept()
                with link, suppress(OSError, ValueError):
                    link.settimeout(10)
                    offered, rank = link.recv(64).decode().split()
                    if offered == token:
                        link.sendall(b"!")
                        self._keep(int(rank), link)
        return token

    def _connect_to_rank_0(self) -> str:
        deadline = time.monotonic() + JOIN_SECONDS
        while time.monotonic() < deadline:
            # Until rank 0 has started again, the key may be that of an earlier try.
            port, token = self._store.get("shardtrain/control").decode().split()
            with suppress(OSError), socket.create_connection((self._host, int(port)), 30) as link:
                link.sendall(f"{token} {self.rank}".encode())
                if link.recv(1) == b"!":
                    self._keep(0, link)
                    return str(token)
            time.sleep(0.1)
        raise TimeoutError("rank 0 did not answer")

    def _keep(self, rank: int, link: socket.socket) -> None:
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._addresses.append(link.getsockname()[0].removeprefix("::ffff:"))
        self.peers[rank] = Connection(link.detach())


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
