"""Pieces together how a process ended from its own notes, its parent's and faulthandler's."""

import signal
import time
from dataclasses import replace

from rankdoctor.model.ranks import Ending
from rankdoctor.model.source import Stack
from rankdoctor.watcher.process import Process
from rankdoctor.watcher.sites import Sites
from rankdoctor.watcher.stack_dumps import read_dump

_STATUS_DELAY_NS = 10**9
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def ending_of(process: Process, sites: Sites, last_seen: Stack, final: bool) -> Ending | None:
    """None while it runs. `final`: the job is over, so no exit status is still to come."""
    ending = _own_ending(process, sites, last_seen, final)
    if ending is None:
        return None
    told = [event for event in process.signals if not event["own"] and event["signal"] in _ENDING_SIGNALS]
    if told and told[0]["at"] < ending.at_ns:
        code = ending.code if ending.kind == "signal" else told[0]["signal"]
        return replace(ending, kind="signal", code=code, sender="the launcher", knock_on=True)
    return ending


def _own_ending(process: Process, sites: Sites, last_seen: Stack, final: bool) -> Ending | None:
    events, code = process.events, process.exit_code
    end, hint = events.get("end"), events.get("exit")
    over = end is not None or not process.alive
    if error := events.get("raised") or (over and hint and hint.get("error")) or (end and end["error"]):
        at_ns = (events.get("raised") or hint or end or {})["at"]
        # A handler or `finally` block may have made calls since the exception was raised.
        earlier = [one["at"] for one in process.caught if one["frames"][:1] == error["frames"][:1]][-1:]
        raised = sites.raised(error, min([at_ns, *earlier]))
        if raised.type == "KeyboardInterrupt":
            return Ending("signal", signal.SIGINT, stack=raised.stack, exact=True, knock_on=True, at_ns=at_ns)
        return Ending("exception", error=raised, stack=raised.stack, exact=True, at_ns=raised.at_ns)
    told_to = any(event["signal"] == -(code or 0) and not event["own"] for event in process.signals)
    if code is not None and code < 0 and not (end and told_to):
        return _by_signal(process, sites, -code, last_seen)
    if hint and (end or hint.get("final")) and code in (None, hint["code"] & 0xFF, -signal.SIGTERM):
        stack = sites.frames(hint["frames"]) if "frames" in hint else sites.stack(hint["site"])
        return Ending("exit", hint["code"], stack=stack, exact=True, at_ns=hint["at"])
    if code is not None and code > 0:
        return Ending("exit", code, stack=last_seen, at_ns=(end or {}).get("at", process.dead_ns))
    if end:
        left = events.get("left")
        stack = sites.stack(left["site"]) if left else last_seen
        return Ending("finished", stack=stack, exact=bool(left), step=end["step"], at_ns=(left or end)["at"])
    if not process.alive and (final or time.monotonic_ns() - process.dead_ns > _STATUS_DELAY_NS):
        return Ending("vanished", stack=last_seen, at_ns=process.dead_ns)
    return None


def _by_signal(process: Process, sites: Sites, number: int, last_seen: Stack) -> Ending:
    ending = Ending("signal", number, stack=last_seen, at_ns=process.dead_ns or time.monotonic_ns())
    for event in process.signals:
        if event["own"] and event["signal"] == number:
            return replace(ending, stack=sites.stack(event["site"]), exact=True, sender="itself", at_ns=event["at"])
    crashed = number not in _ENDING_SIGNALS and read_dump(process.stacks_path)
    if crashed and crashed[0]["frames"]:
        return replace(ending, stack=sites.frames(crashed[0]["frames"]), exact=crashed[1])
    return ending
