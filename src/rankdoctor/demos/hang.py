"""Rank 0 alone averages the loss for logging, and the job freezes."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def log_loss(step: int, loss: torch.Tensor) -> None:
    dist.all_reduce(loss)
    print(f"step {step}: loss {loss.item() / dist.get_world_size():.3f}")


def train() -> None:
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 31):
        loss = model(torch.randn(4, 8)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            if dist.get_rank() == 0:
                log_loss(step, loss.detach())
            dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
