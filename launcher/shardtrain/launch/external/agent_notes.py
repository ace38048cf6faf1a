"""What a rank leaves for the one that its torchrun agent starts in its place.

torchrun counts only the restarts that follow a failure, and not those for an agent that joins. Its store may
be another agent's afterwards. But an agent keeps one folder, where it clears a rank's part at each start.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from shardtrain.report.run_files import replace_file


class AgentNotes:
    """Without torchrun, they last as long as the process."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._notes: dict[str, Any] = {"starts": 0}
        # It is AGENT/attempt_N/LOCAL_RANK/error.json.
        own = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent
        if own.parent.name.startswith("attempt_"):
            self._file = own.parents[1] / f"shardtrain_{own.name}.json"
            if self._file.exists():
                self._notes = json.loads(self._file.read_text())
        # A script may run several commands in one start.
        if self._file and not (mark := own / "shardtrain_started").exists():
            self._write("starts", self._notes["starts"] + 1)
            mark.touch()
        self.restarts: int = max(self._notes["starts"] - 1, 0)

    def get(self, key: str) -> str | None:
        return self._notes.get(f"{key} of {sys.argv}")

    def set(self, key: str, value: str) -> None:
        self._write(f"{key} of {sys.argv}", value)

    def _write(self, key: str, value: object) -> None:
        self._notes[key] = value
        if self._file:
            replace_file(self._file, [json.dumps(self._notes).encode()])
