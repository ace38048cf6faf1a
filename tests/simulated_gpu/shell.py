"""Runs `shardtrain` commands one after another in one process, so that torch is loaded only once.

Each line of input is a command in JSON, and each line of output is its exit status.
"""

import json
import os
import sys
from importlib.metadata import entry_points


def main():
    (script,) = entry_points(group="console_scripts", name="shardtrain")
    commands, statuses = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for command in map(json.loads, commands):
        os.environ["SIMULATED_GPU_RECORD"] = command["record"]
        sys.argv = ["shardtrain", *command["arguments"]]
        with open(command["output"], "w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            status = script.load()()
            sys.stdout.flush()
        print(status, file=statuses)


if __name__ == "__main__":
    main()
