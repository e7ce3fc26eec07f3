"""One rank waits for a lock that it already holds. The demo gives up after 6 seconds."""

import threading

import torch.distributed as dist

cache_lock = threading.Lock()


def refresh_cache() -> None:
    with cache_lock:
        print("refreshed")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        with cache_lock:
            refresh_cache()
    dist.barrier()
    dist.destroy_process_group()
