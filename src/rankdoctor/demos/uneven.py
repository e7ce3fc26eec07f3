"""One rank's share of the data holds an extra batch."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    batches = torch.randn(13, 4, 8)[dist.get_rank() :: dist.get_world_size()]
    for batch in batches:
        model(batch).mean().backward()
    dist.barrier()
    dist.destroy_process_group()
