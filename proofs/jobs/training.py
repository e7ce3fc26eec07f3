"""What the jobs share: a small model, its data, and a checksum of every bit of its weights."""

import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn

RANK = int(os.environ["RANK"])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def join():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")


class Block(nn.Linear):
    def forward(self, value):
        return super().forward(value).tanh()


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(Block(32, 32) for _ in range(3)))


def batch(step):
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(step * 100 + RANK))


def train(model, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step).to(DEVICE)).square().mean().backward()
        optimizer.step()
    return model.parameters()


def report(name, tensors, *more):
    whole = [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]
    digest = hashlib.sha256(b"".join(tensor.detach().float().cpu().numpy().tobytes() for tensor in whole))
    os.write(1, f"\nresult {name}, rank {RANK}: {digest.hexdigest()[:12]} {' '.join(map(str, more))}\n".encode())
