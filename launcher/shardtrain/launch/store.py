"""The key-value store through which ranks first meet."""

import os
import socket
from datetime import timedelta

from torch.distributed import Store, TCPStore


def open_store(host: str, port: int, timeout: timedelta, listener: socket.socket | None) -> Store:
    """The rank that has a `listener` serves it."""
    # With no DNS, torch warns from C++ that it cannot name its own socket. Real faults are raised.
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return TCPStore(
            host,
            port,
            is_master=listener is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
