"""Healthy jobs that look like a wait cycle for some seconds."""

import threading
import time

import torch
import torch.distributed as dist
from parts import batch, ddp, ones

PAUSE_S = 4


def slow_backward(rank, size):
    """Rank 0's reduction is under way when its backward pauses, and then makes the call that rank 1 is in."""
    side, model = dist.new_group(backend="gloo"), ddp()

    def pause_then_meet(gradient):
        threading.Event().wait(PAUSE_S)
        dist.barrier(side)

    for step in range(3):
        inputs = batch().requires_grad_()
        early = inputs * 2
        if (rank, step) == (0, 2):
            inputs.register_hook(pause_then_meet)
        loss = model(early).sum()
        if (rank, step) == (1, 2):
            dist.barrier(side)
        loss.backward()
    return loss.item()


def _opposite_orders(rank, pause):
    """NCCL only. Rank 0 pauses between two calls, and makes the second on a stream that it has not used before."""
    first, second, values = dist.new_group(), dist.new_group(), [ones(1), ones(1)]
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1)
        ones(1).item()
    for group in (first, second):
        dist.all_reduce(ones(1), group=group)
    torch.cuda.synchronize()
    if rank == 0:
        dist.all_reduce(values[0], group=first)
        with torch.cuda.stream(side):
            pause()
            dist.all_reduce(values[1], group=second)
    else:
        dist.all_reduce(values[1], group=second)
        dist.all_reduce(values[0], group=first)
    torch.cuda.synchronize()
    return sum(values).item()


def second_stream_after_a_long_kernel(rank, size):
    def pause():
        torch.cuda._sleep(PAUSE_S * 2 * 10**9)
        torch.cuda.current_stream().synchronize()

    return _opposite_orders(rank, pause)


def second_stream_after_a_sleep(rank, size):
    return _opposite_orders(rank, lambda: time.sleep(PAUSE_S))
