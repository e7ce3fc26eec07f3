"""One rank meets a bad record, and the others report lost connections."""

import torch
import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo")
    prices = [["1.5", "2.0"], ["0.5", "n/a"], ["3.0", "1.0"]][dist.get_rank()]
    for price in prices:
        dist.all_reduce(torch.tensor([float(price)]))
    dist.destroy_process_group()
