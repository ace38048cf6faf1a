"""Watches processes that a test has started."""

import os
import socket
import time
from pathlib import Path

IMPORT_PATH = os.pathsep.join(str(Path(__file__).parents[2] / name) for name in ("tests", "launcher"))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_to_end(processes):
    try:
        for process in processes:
            process.start()
        wait_until(lambda: not any(process.is_alive() for process in processes), 300)
    finally:
        for process in processes:
            process.kill()


def noted_pids(folder):
    """Each rank's id and its parent's, as `targets.note_pids` left them."""
    return [tuple(map(int, path.read_text().split())) for path in sorted(folder.glob("pids*"))]
