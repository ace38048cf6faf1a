"""Faults for a run to carry. `lr_schedule._target_` names one, so that each rank plants it as it starts."""

import torch

from simulated_gpu.simulator.communicator import Communicator, Work


def _planted(plant):
    def schedule(total_steps, **options):
        plant()
        return lambda update: 1.0

    return schedule


@_planted
def nothing():
    pass


@_planted
def host_tensor_in_the_model():
    def add_zeros(module, inputs, output):
        return output + torch.zeros(output.shape[-1]) if isinstance(module, torch.nn.LayerNorm) else None

    torch.nn.modules.module.register_module_forward_hook(add_zeros)


@_planted
def side_streams_do_not_wait():
    """A copy starts before the computation that it copies has finished."""
    _drop_waits(lambda stream: stream != torch.cuda.default_stream())


@_planted
def computation_does_not_wait():
    """The forward pass starts before the weights have arrived."""
    _drop_waits(lambda stream: stream == torch.cuda.default_stream())


def _drop_waits(is_chosen):
    for name in "wait_event", "wait_stream":
        wait = getattr(torch.cuda.Stream, name)
        setattr(
            torch.cuda.Stream, name, lambda stream, other, wait=wait: is_chosen(stream) or wait(stream, other)
        )


@_planted
def host_does_not_wait():
    """The host adds up a micro-batch's gradients before they have arrived."""
    torch.cuda.Event.synchronize = lambda event: None


@_planted
def collectives_are_not_awaited():
    Work.wait = lambda work, timeout=None: True


@_planted
def collectives_are_awaited_at_once():
    start = Communicator.start

    def start_and_wait(*args, **kwargs):
        work = start(*args, **kwargs)
        work.wait()
        return work

    Communicator.start = start_and_wait
