"""Pieces that the scenarios share."""

import os

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

DEVICE = "cuda" if os.environ.get("TEST_BACKEND") == "nccl" else "cpu"


def ones(*shape, dtype=torch.float32):
    return torch.ones(*shape, dtype=dtype, device=DEVICE)


def batch(rows=4):
    return torch.randn(rows, 8).to(DEVICE)


def network(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 2)).to(DEVICE)


def ddp(*middle, **options):
    return DistributedDataParallel(network(*middle), **options)


def descend(model):
    """Plain gradient descent. torch.optim would add a second of imports to every test."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.05 * parameter.grad
                parameter.grad = None


def checksum(model):
    return sum(parameter.detach().sum() for parameter in model.parameters())


def mesh_of(size):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(DEVICE, (size,))


def sharded(size):
    try:
        from torch.distributed.fsdp import fully_shard
    except ImportError:  # before torch 2.6
        from torch.distributed._composable.fsdp import fully_shard

    torch.manual_seed(0)
    model, mesh = network(nn.Linear(8, 8)), mesh_of(size)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = nn.Linear(8, 1), nn.Linear(8, 1)

    def forward(self, x, with_extra):
        return (self.main(x) + self.extra(x) if with_extra else self.main(x)).mean()
