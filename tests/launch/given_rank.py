"""What the command does in a process that torchrun or srun started."""

import json
import os
import resource
import sys
from pathlib import Path

from shardtrain.core.errors import Refusal, ShardtrainError
from shardtrain.launch import gpus
from shardtrain.launch.external.agreement import agree, together
from shardtrain.launch.external.environment import given_ranks
from shardtrain.launch.job import Job, run
from shardtrain.report.console import print_error


def pretend_gpus(host_id, uuids):
    """The launcher sees these GPUs, and a rank that gets past its checks computes on the CPU."""
    import torch

    from shardtrain.launch import worker

    os.environ.update({"NCCL_HOSTID": host_id} if host_id else {})
    gpus.visible_gpus = lambda: [gpus.Gpu("Some GPU", uuid, 90, 13000) for uuid in uuids]
    worker._claim_gpu = lambda index: torch.device("cpu", index)
    return "cuda"


def main(folder, jobs):
    """Runs the jobs as a sweep does, and leaves a line for each."""
    given, status = given_ranks(), 0
    name = agree("folder", f"chosen by rank {given.rank} on try {given.restarts}")
    for options in jobs:
        options = {"world_size": given.world_size, "payload": {}, **options}
        options["payload"] = {"folder": str(folder), **options["payload"]}
        sweep = options.pop("sweep", True)
        target = f"launch.targets:{options.pop('target')}"
        device = pretend_gpus(*options.pop("gpus")) if "gpus" in options else "cpu"
        try:
            with together():
                if "lacks" in options:
                    raise Refusal(f"{options['lacks']} does not exist.")
            log_file = Path(folder, options.pop("log", "log"))
            result = run(Job(target, device=device, log_file=log_file, **options))
        except ShardtrainError as error:
            result, status = str(error), error.exit_status
            if given.rank == 0:
                print_error(result)
            if not sweep:
                break
        with Path(folder, f"results{given.rank}").open("a") as file:
            print(json.dumps([name, result]), file=file)
    sys.exit(status)


def as_task(environment, folder, jobs):
    output = os.open(Path(folder, "output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(environment)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    main(folder, jobs)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
