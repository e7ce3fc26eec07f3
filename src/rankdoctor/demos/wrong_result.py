"""One rank takes the maximum while the others sum. Without the guard, the job exits 0."""

import torch
import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo")
    correct = torch.tensor([10.0 + dist.get_rank()])
    dist.all_reduce(correct, dist.ReduceOp.MAX if dist.get_rank() == 2 else dist.ReduceOp.SUM)
    dist.destroy_process_group()
