"""Jobs whose ranks disagree."""

import contextlib

import torch
import torch.distributed as dist
from parts import DEVICE, TwoHeads, batch, ddp, descend, mesh_of, network, ones, sharded
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def other_operation(rank, size):
    value = ones(4)
    if rank == 1:
        dist.broadcast(value, 0)
    dist.all_reduce(value)
    return value.sum()


def other_operation_after_many_groups(rank, size):
    kept = torch.zeros(1)  # older torch deadlocks if a group is freed together with its last tensor
    for _ in range(200):
        group = dist.new_group([0, 1], backend="gloo")
        if rank < 2:
            dist.all_reduce(kept, group=group)
            dist.destroy_process_group(group)
    return other_operation(rank, size)


def other_dtype(rank, size):
    count = torch.tensor([0 if rank == 2 else 1.5], device=DEVICE, dtype=torch.int32 if rank == 2 else torch.float32)
    dist.all_reduce(count)


def other_size(rank, size):
    scores = ones(3 if rank == 0 else 5)
    dist.all_gather_into_tensor(ones(size * len(scores)), scores)


def other_root(rank, size):
    dist.reduce(ones(2), dst=rank // 2)


def other_reduction(rank, size):
    dist.all_reduce(ones(2), dist.ReduceOp.MIN if rank == 1 else dist.ReduceOp.SUM)


def async_calls_in_another_order(rank, size):
    tensors = [ones(2), ones(6)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in (tensors[::-1] if rank == 2 else tensors)]
    for work in works:
        work.wait()


def mismatch_in_a_subgroup(rank, size):
    odd = dist.new_group([1, 2, 3])
    if rank == 3:
        dist.barrier(odd)
    elif rank > 0:
        dist.all_reduce(ones(2), group=odd)
    dist.barrier()


def object_call_skipped(rank, size):
    errors = ["late"] * (rank != 1)
    if errors:
        dist.all_gather_object([None] * size, errors)
    dist.barrier()


def evaluation_on_one_rank(rank, size):
    model = ddp(nn.BatchNorm1d(8))
    for _ in range(3):
        model(batch()).sum().backward()
    if rank == 0:
        model.eval()(batch())
    dist.barrier()


def logging_call_meets_gradients(rank, size):
    model = ddp()
    for step in range(6):
        loss = model(batch()).sum()
        loss.backward()
        if rank == 0 and step == 3:
            dist.all_reduce(loss.detach())


def skips_a_bad_batch(rank, size):
    model = ddp()
    for step in range(6):
        loss = model(batch() * (float("nan") if (rank, step) == (2, 3) else 1)).sum()
        if loss.isnan():
            continue
        loss.backward()
    dist.barrier()


def one_batch_more(rank, size):
    model = ddp()
    for rows in torch.arange(16)[rank::size]:
        model(batch(int(rows) + 1)).sum().backward()


def swallows_an_error(rank, size):
    model = ddp()
    for step in range(5):
        try:
            loss = model(batch()[:, : 7 if (rank, step) == (1, 2) else 8]).sum()
        except RuntimeError:
            continue
        loss.backward()
    dist.barrier()


def frozen_layer_on_one_rank(rank, size):
    model = network()
    model[0].requires_grad_(rank != 1)
    DistributedDataParallel(model)


def wider_layer_on_one_rank(rank, size):
    DistributedDataParallel(nn.Linear(8, 3 + (rank == 2)).to(DEVICE))


def head_unused_then_logging(rank, size):
    model = DistributedDataParallel(TwoHeads().to(DEVICE))
    for step in range(5):
        loss = model(batch(), with_extra=(rank, step) != (2, 3))
        loss.backward()
        descend(model)
        dist.all_reduce(loss.detach())


def head_unused_everywhere(rank, size):
    model = DistributedDataParallel(TwoHeads().to(DEVICE))
    for _ in range(3):
        model(batch(), with_extra=False).backward()
        dist.barrier()  # or the first rank to raise has the other ended before its backward


def fsdp_forward_on_one_rank(rank, size):
    model = sharded(size)
    model(batch()).sum().backward()
    if rank == 0:
        model(batch(1))
    dist.barrier()


def dtensor_gathered_on_one_rank(rank, size):
    from torch.distributed._tensor import DTensor, Shard  # public only from torch 2.5

    weights = DTensor.from_local(ones(4), mesh_of(size), [Shard(0)])
    if rank == 0:
        print(weights.full_tensor().cpu())
    dist.barrier()


def swapped_in_branches(rank, size):
    hits, total = ones(1), ones(1)
    if rank == 2:
        dist.all_reduce(total)
        dist.all_reduce(hits)
    else:
        dist.all_reduce(hits)
        dist.all_reduce(total)


def cycle_across_groups(rank, size):
    pairs = [dist.new_group([first, (first + 1) % size]) for first in range(size)]
    value = ones(1)
    for pair in sorted((rank, (rank - 1) % size)):
        dist.all_reduce(value, group=pairs[pair])
    value.item()
    for _ in range(10):
        dist.all_reduce(value, group=pairs[rank])
        dist.all_reduce(value, group=pairs[rank - 1])
    return value.item()


def cycle_through_backward(rank, size):
    pair, model = dist.new_group([0, 1]), ddp()
    for step in range(5):
        if rank == 0 and step == 3:
            dist.barrier(pair)
        loss = model(batch()).sum()
        loss.backward()
        loss.item()


def ring_receives_first(rank, size):
    value = ones(4)
    dist.recv(value, (rank - 1) % size)
    dist.send(value, (rank + 1) % size)
    return value.sum()


def both_send_first(rank, size):
    value = ones(4)
    dist.send(value, 1 - rank)
    dist.recv(value, 1 - rank)
    return value.sum()


def receive_meets_barrier(rank, size):
    value = ones(1)
    dist.barrier()
    if rank == 0:
        dist.recv(value, 1)
        value.item()
    dist.barrier()


def message_too_large(rank, size):
    if rank == 0:
        dist.send(ones(64), 1)
    else:
        dist.recv(ones(4), 0)
    dist.barrier()


def group_made_by_members_only(rank, size):
    if rank < 3:
        workers = dist.new_group([0, 1, 2])
        dist.barrier(workers)
    everyone = dist.new_group([0, 1, 2, 3])
    dist.barrier(everyone)


def most_ranks_skip_backward(rank, size):
    model = ddp()
    for step in range(5):
        loss = model(batch() * (float("nan") if rank and step == 3 else 1)).sum()
        if loss.isnan():
            continue
        loss.backward()
    dist.barrier()


def suppresses_an_unrelated_error(rank, size):
    try:
        if rank == 0:
            with contextlib.suppress(RuntimeError):
                network()(batch()[:, :3])
            dist.barrier()
        dist.all_reduce(ones(1))
    except KeyboardInterrupt:
        pass


def constant_loss(rank, size):
    model = ddp()
    for step in range(5):
        loss = model(batch()).sum()
        (ones(()).requires_grad_() if (rank, step) == (1, 3) else loss).backward()
