"""torchrun's exit barrier, at which an agent whose ranks have ended well waits up to five minutes for the others."""

import contextlib
import os
from typing import Any

_NODES = "rankdoctor/nodes"


def mark_arrival(path: str) -> None:
    from torch.distributed.elastic.agent.server.api import SimpleElasticAgent

    exit_barrier = SimpleElasticAgent._exit_barrier

    def mark_and_wait(agent: Any) -> Any:
        with contextlib.suppress(OSError):
            os.mkdir(path)
        return exit_barrier(agent)

    SimpleElasticAgent._exit_barrier = mark_and_wait


def count_as_node_0_does() -> None:
    """With a static rendezvous the job is as large as node 0's --nnodes, but each agent counts to its own.

    One that was given more waits in vain, and one that was given fewer may release node 0, and with it the store, while
    other nodes still work.
    """
    from torch.distributed.elastic.agent.server.api import SimpleElasticAgent

    assign_ranks, exit_barrier = SimpleElasticAgent._assign_worker_ranks, SimpleElasticAgent._exit_barrier
    nodes = 0

    def assign_and_learn(agent: Any, store: Any, node_rank: int, own_count: int, *args: Any, **kwargs: Any) -> Any:
        nonlocal nodes
        with contextlib.suppress(Exception):
            if node_rank == 0:
                store.set(_NODES, str(own_count))
        workers = assign_ranks(agent, store, node_rank, own_count, *args, **kwargs)  # the others wait here for node 0
        with contextlib.suppress(Exception):
            nodes = int(store.get(_NODES)) if store.check([_NODES]) else 0
        return workers

    def wait_for_those(agent: Any) -> Any:
        # Not sooner, because the workers are told this number.
        with contextlib.suppress(AttributeError):
            agent._worker_group.group_world_size = nodes or agent._worker_group.group_world_size
        return exit_barrier(agent)

    SimpleElasticAgent._assign_worker_ranks, SimpleElasticAgent._exit_barrier = assign_and_learn, wait_for_those
