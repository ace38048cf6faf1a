"""A host with simulated GPUs, or with none, that runs `shardtrain` commands.

As a program, this runs any command beside eight of them: python tests/simulated_gpu/machine.py COMMAND...
"""

import json
import os
import select
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
_COMMAND_SECONDS = 600


def gpu_environment(folder, num_gpus=8):
    """Builds the driver in `folder`. Every Python started in this environment finds the simulated GPUs."""
    subprocess.run(
        ["gcc", "-shared", "-fPIC", HERE / "simulator/libcuda.c", "-o", folder / "libcuda.so.1"], check=True
    )
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    for key, paths in ("PYTHONPATH", [HERE / "site", HERE.parent]), ("LD_LIBRARY_PATH", [folder]):
        environment[key] = os.pathsep.join([*map(str, paths), *filter(None, [os.environ.get(key)])])
    # Inductor would write Triton for the GPU that it sees, so torch.compile does nothing here.
    return environment | {"SIMULATED_GPUS": str(num_gpus), "TORCHDYNAMO_DISABLE": "1"}


@dataclass
class Finished:
    status: int
    output: str
    record: Path
    """The folder of what each process asked of its GPU."""


class Machine:
    """It keeps one launcher alive, whose fork server then loads torch only once."""

    def __init__(self, folder, environment):
        self._folder = folder
        self._shell = subprocess.Popen(
            [sys.executable, "-P", HERE / "shell.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            cwd=folder,
        )

    def shardtrain(self, *arguments):
        record = Path(tempfile.mkdtemp(prefix="record-", dir=self._folder))
        output = record / "output.txt"
        command = {"arguments": [*map(str, arguments)], "output": str(output), "record": str(record)}
        print(json.dumps(command), file=self._shell.stdin, flush=True)
        answered, _, _ = select.select([self._shell.stdout], [], [], _COMMAND_SECONDS)
        if not (status := answered and self._shell.stdout.readline()):
            self._shell.kill()
            raise RuntimeError(f"The launcher hung or crashed:\n{output.read_text()}")
        return Finished(int(status), output.read_text(), record)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._shell.communicate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(subprocess.run(sys.argv[1:], env=gpu_environment(Path(scratch))).returncode)
