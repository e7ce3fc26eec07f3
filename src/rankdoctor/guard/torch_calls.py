"""Wraps the methods of ProcessGroup, through which every Python collective passes however it was imported."""

import sys
from _thread import get_ident
from time import monotonic_ns
from typing import Any

from ..wire import ring
from ..wire.ring import FAILED, SLOTS, STATE, WAITED, WAITING
from . import errors, signatures
from .channels import Channel, Ring, Token
from .recorder import recorder
from .signatures import Describer
from .torch_groups import Group, adopt, groups
from .wrapping import Function, hide_frame, replace

_COLLECTIVES: dict[str, Describer] = {
    "allreduce": signatures.all_reduce,
    "allreduce_coalesced": signatures.all_reduce,
    "broadcast": signatures.broadcast,
    "reduce": signatures.reduce,
    "allgather": signatures.all_gather,
    "allgather_coalesced": signatures.all_gather,
    "allgather_into_tensor_coalesced": signatures.all_gather,
    "_allgather_base": signatures.all_gather_single,
    "reduce_scatter": signatures.reduce_scatter,
    "reduce_scatter_tensor_coalesced": signatures.reduce_scatter,
    "_reduce_scatter_base": signatures.reduce_scatter,
    "gather": signatures.gather,
    "scatter": signatures.scatter,
    "alltoall": signatures.all_to_all,
    "alltoall_base": signatures.all_to_all_single,
    "barrier": signatures.barrier,
    "monitored_barrier": signatures.monitored_barrier,
    # The names that torch 2.13 uses.
    "all_gather_single": signatures.all_gather_single,
    "all_gather_single_coalesced": signatures.all_gather,
    "reduce_scatter_single": signatures.reduce_scatter,
    "reduce_scatter_single_coalesced": signatures.reduce_scatter,
    "all_to_all_single": signatures.all_to_all_single,
}
_TRANSFERS: dict[str, Describer] = {
    "send": signatures.send,
    "recv": signatures.recv,
    "recv_anysource": signatures.recv_from_any,
}
_MOST_PENDING = 4096

_pending: dict[int, list[Token]] = {}
"""The calls behind each Work object that nobody has waited for yet, by its id."""
_batch: list[Token] = []
"""Sends and receives inside `batch_isend_irecv`, which get one Work between them at its end."""


def install(c10d: Any) -> None:
    for name, describe in _COLLECTIVES.items():
        replace(c10d.ProcessGroup, name, lambda original, describe=describe: recording(original, describe))  # type: ignore[misc]
    for name, describe in _TRANSFERS.items():
        replace(c10d.ProcessGroup, name, lambda original, describe=describe: recording(original, describe, True))  # type: ignore[misc]
    for name in ("_start_coalescing", "_end_coalescing"):
        replace(c10d.ProcessGroup, name, _coalescing)
    replace(c10d.Work, "wait", waiting)
    recorder.on_reset.extend([_pending.clear, _batch.clear])


def recording(original: Function, describe: Describer, transfer: bool = False) -> Function:
    """Wrap a function whose first argument is a process group. The call itself stays outside our error handling."""

    def call(process_group: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        token = begin(groups.get(id(process_group)), process_group, describe, args, kwargs, transfer)
        try:
            work = original(process_group, *args, **kwargs)
        except BaseException as error:
            if token:
                recorder.safely(fail, token, error)
            hide_frame(error)
            raise
        if token:
            end(token, work)
        return work

    return call


def begin(group: Group | None, given: Any, describe: Describer, args: Any, kwargs: Any, transfer: bool) -> Token | None:
    """`given` is the process group, or its name, as the caller gave it."""
    try:
        group = group or adopt(given)
        if group is None:
            return None
        try:
            description = describe(*args, **kwargs)
        except (TypeError, AttributeError, IndexError, ValueError):
            return None  # Either torch rejects these arguments too, or the call is counted as a hidden one.
        channel = group.only or group.channel_for(description[3])
        return channel.begin(description, transfer, 3) if channel else None
    except Exception as error:
        recorder.give_up(error)
        return None


def end(token: Token, work: Any) -> None:
    try:
        channel, calls, _, word, at_ns = token
        channel.accounted = channel.sequence()
        channel.busy = False
        calls.words[STATE] = 0
        if work is not None:
            if len(_pending) > _MOST_PENDING:
                _pending.clear()
            _pending[id(work)] = [token]
        elif calls is channel.calls:  # a synchronous call that torch has already put on the current stream
            calls.words[word + WAITED] = at_ns
        elif len(_batch) < _MOST_PENDING:
            _batch.append(token)
    except Exception as error:
        recorder.give_up(error)


def fail(token: Token, error: BaseException) -> None:
    channel, calls, position, _, _ = token
    if channel.resume() or calls is not channel.calls:
        calls.words[STATE] = position * 4 + FAILED
    else:
        calls.words[STATE] = 0
        calls.retract(position)
    errors.note_caught(error)


def waiting(original: Function) -> Function:
    """Wrap a function that waits for the call behind its first argument. A wait with a time limit is no deadlock."""

    def wait(work: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        tokens = _pending.pop(id(work), None)
        inside = _begin_wait(tokens) if tokens and not (args or kwargs) else None
        try:
            result = original(work, *args, **kwargs)
        except BaseException as error:
            if inside:
                inside.words[STATE] |= FAILED
                recorder.safely(errors.note_caught, error)
            hide_frame(error)
            raise
        if inside:
            inside.words[STATE] = 0
        return result

    return wait


def _begin_wait(tokens: list[Token]) -> Ring | None:
    try:
        if get_ident() != recorder.home_thread and not recorder.backward_site:
            return None
        inside, now = None, monotonic_ns()
        for channel, calls, position, word, _ in tokens:
            if calls.count - position < SLOTS:
                inside = calls
                calls.words[word + WAITED] = now
                calls.words[STATE] = position * 4 + WAITING
                if channel.stream and channel.stream() + ring.FIRST_STREAM != calls.words[word + ring.LANE]:
                    calls.words[word + ring.LANE] = ring.MIXED_LANE
        return inside
    except Exception as error:
        recorder.give_up(error)
        return None


def _coalescing(original: Function) -> Function:
    """Whatever torch counts for opening or closing a batch is no collective: only some ranks may be in it."""

    def call(process_group: Any, /, *args: Any, **kwargs: Any) -> Any:
        channels = recorder.safely(_hold, process_group) or []
        work = None
        try:
            work = original(process_group, *args, **kwargs)
        finally:
            recorder.safely(_release, channels, work)
        return work

    return call


def _hold(process_group: Any) -> list[Channel]:
    group = groups.get(id(process_group))
    channels = group.channels if group else []
    for channel in channels:
        channel.catch_up()
        channel.busy = True
    for _, calls, position, _, _ in _batch[:1]:
        calls.words[STATE] = position * 4 + ring.LAUNCHING
    return channels


def _release(channels: list[Channel], work: Any) -> None:
    for channel in channels:
        channel.resume()
    for _, calls, *_ in _batch[:1]:
        calls.words[STATE] = 0
    if work is not None and _batch and sys.exc_info()[1] is None:
        _pending[id(work)] = _batch[:]
    _batch.clear()
