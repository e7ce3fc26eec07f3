"""Watches one job from start to end: follows its records, tells the user, keeps the report and stops it on proof."""

import contextlib
import signal
import sys
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rankdoctor.model.evidence import Evidence
from rankdoctor.model.ranks import RankState
from rankdoctor.model.report import Finding, Report
from rankdoctor.report.json_format import write_report
from rankdoctor.report.notices import say
from rankdoctor.watcher.attempt import Attempt
from rankdoctor.watcher.judge import Judge, Limits
from rankdoctor.watcher.records import Records
from rankdoctor.watcher.stopping import Stopper, kill_if_stopped_and_told
from rankdoctor.watcher.verdict import Verdict, findings_of, unexplained_errors

_LONGEST_TICK_S = 1.0
"""A longer pause means that we were suspended, most likely with the job, and does not count as waiting."""
_SHUTDOWN_S = 60.0
"""A job that outlives a signal by this long, with every rank alive, has shrugged it off."""


@dataclass
class _Case:
    judge: Judge
    evidence: Evidence
    findings: tuple[Finding, ...] = ()
    at_signal: Evidence | None = None
    stopped: bool = False
    over: bool = False


class Watch:
    def __init__(
        self,
        folder: str,
        limits: Limits,
        stopper: Stopper,
        stops: bool,
        report_dir: Path | None,
        environment: Mapping[str, str],
    ) -> None:
        self.records = Records(folder)
        self._limits = limits
        self._stopper = stopper
        self._stops = stops
        self._report_dir = report_dir
        self._verdict = Verdict(environment)
        self._cases: dict[Attempt, _Case] = {}
        self._rank_pids: set[int] = set()
        self._shown: set[Hashable] = set()
        self._written: Report | None = None
        self._clock_s = 0.0
        self._ticked_at = time.monotonic()
        self._signalled_s: float | None = None

    def tick(self) -> None:
        now = time.monotonic()
        self._clock_s += min(now - self._ticked_at, _LONGEST_TICK_S)
        self._ticked_at = now
        self.records.follow(self._clock_s)
        changed = False
        for attempt in list(self.records.attempts):
            if attempt not in self._cases and attempt.members:
                self._open_case(attempt)
                changed = True
        for attempt, case in list(self._cases.items()):
            changed |= self._advance(attempt, case)
        self._stopper.tick()
        if changed:
            self._write(self._report(None))

    def interrupted(self, number: int) -> None:
        """The job is about to be signalled. What follows is its shutdown, so note how things stand."""
        if self._signalled_s is None:
            self.tick()
            self._signalled_s = self._clock_s
            for case in self._cases.values():
                case.at_signal = None if case.over else case.judge.interrupt(self._clock_s, number)

    def finish(self, exit_code: int) -> Report:
        """Clean up after a failed job, then write and print the report."""
        self.tick()
        for attempt, case in self._cases.items():
            if case.at_signal is not None and exit_code:
                self._update(case, case.at_signal, announce=False)
            elif case.at_signal is None and not case.over:
                self._conclude(attempt, case, exit_code)
            if not exit_code and not case.stopped:
                self._outlive_waits(case)
        report = self._report(exit_code)
        if exit_code or any(case.stopped for case in self._cases.values()):
            self._stopper.sweep(self._rank_pids)
        self._write(report)
        if report.status != "ok" or any(finding.severity != "note" for finding in report.findings):
            from rankdoctor.report.terminal import show_report

            with contextlib.suppress(OSError):
                show_report(report, sys.stderr)
        elif not self._rank_pids:
            say(report.gaps[0])
        return report

    def _open_case(self, attempt: Attempt) -> None:
        for earlier, case in list(self._cases.items()):
            if not earlier.alive and (_is_retry(attempt, earlier) or (case.over and not case.findings)):
                if not case.over:
                    self._conclude(earlier, case, None)
                for finding in case.findings[:1]:
                    self._show_headline(self._verdict.remember(finding, "before a restart"))
                del self._cases[earlier]
                self.records.release(earlier)
        self._cases[attempt] = _Case(Judge(attempt, self._limits), Evidence())

    def _advance(self, attempt: Attempt, case: _Case) -> bool:
        processes = [member.process for member in attempt.members.values()]
        self._rank_pids.update(process.pid for process in processes)
        if self._signalled_s is not None or case.evidence.terminated_by or any(case.evidence.failures()):
            for process in processes:
                kill_if_stopped_and_told(process)
        if self._signalled_s is not None:
            if self._clock_s - self._signalled_s > _SHUTDOWN_S and all(process.alive for process in processes):
                self._signalled_s = case.at_signal = None
            return False
        if case.stopped:  # a rank may have started since
            self._stopper.stop(processes, ())
        if not case.judge.tick(self._clock_s):
            return False
        ruling = case.judge.ruling
        timed_out = bool(ruling.evidence.stall or (ruling.evidence.cycle and ruling.evidence.cycle.doubt))
        case.stopped = ruling.stop and (self._stops or timed_out) and attempt.alive
        self._update(case, ruling.evidence, announce=attempt.alive and not case.stopped)
        if case.stopped:
            self._write(self._report(None))
            say(f"stopping the job: {case.findings[0].summary}")
            self._stopper.stop(processes, [attempt.members[rank].process for rank in ruling.waiting])
        elif not case.findings and not case.judge.is_settling:
            self.records.remove_files(list(attempt.release_finished_channels()))
        return True

    def _conclude(self, attempt: Attempt, case: _Case, exit_code: int | None) -> None:
        if exit_code == 0 and attempt.alive and not case.stopped:
            case.judge.look(self._clock_s)  # the command has left its ranks running in the background
        else:
            case.judge.conclude(self._clock_s)
        evidence, case.over = case.judge.ruling.evidence, True
        told = [
            state.ending.code for state in evidence.ranks.values() if state.ending and state.ending.kind == "signal"
        ]
        if exit_code and told and not findings_of(evidence) and not unexplained_errors(evidence):
            evidence = replace(evidence, terminated_by=told[0] or signal.SIGTERM)
        if exit_code == 0:
            evidence = replace(
                evidence, ranks={rank: state for rank, state in evidence.ranks.items() if not _vanished(state)}
            )
        self._update(case, evidence, announce=False)

    def _outlive_waits(self, case: _Case) -> None:
        if case.evidence.stall or (case.evidence.cycle and case.evidence.cycle.doubt):
            self._update(case, replace(case.evidence, stall=None, cycle=None), announce=False)

    def _update(self, case: _Case, evidence: Evidence, announce: bool) -> None:
        waited, earlier = _wait_key(case.evidence), case.findings
        case.evidence, case.findings = evidence, findings_of(evidence)
        if waited and waited != _wait_key(evidence) and earlier and ("ended", waited) not in self._shown:
            self._shown.add(("ended", waited))
            self._verdict.remember(earlier[0], "ended")
            if announce and not case.findings:
                say("the wait has ended, and the job is running again")
        for finding in case.findings if announce else ():
            key = _wait_key(evidence) or (finding.cause, finding.severity, finding.locations[:1])
            # A failure is shown at the end, after the launcher's own messages.
            if key not in self._shown and (finding.severity == "warning" or case.judge.ruling.stop):
                from rankdoctor.report.terminal import show_finding

                self._shown.add(key)
                with contextlib.suppress(OSError):
                    show_finding(finding, sys.stderr)
        for gap in evidence.gaps if announce else ():
            if "switched itself off" in gap and "off" not in self._shown:
                self._shown.add("off")
                say(f"{gap}; the job carries on")

    def _show_headline(self, finding: Finding) -> None:
        from rankdoctor.report.terminal import show_headline

        with contextlib.suppress(OSError):
            show_headline(finding, sys.stderr)

    def _report(self, exit_code: int | None) -> Report:
        cases = list(self._cases.values())
        findings = [finding for case in cases for finding in case.findings]
        gaps = [gap for case in cases for gap in case.evidence.gaps]
        if exit_code and not findings:
            gaps = [*(error for case in cases for error in unexplained_errors(case.evidence)), *gaps]
            gaps += [f"the command ended with code {exit_code}, but no rank was seen to fail"] * (not gaps)
        if exit_code is not None and not self._rank_pids:
            gaps.insert(0, "no rank was seen: the command ran no torch.distributed job that the guard could reach")
        stalled = any(case.evidence.stall or case.evidence.cycle for case in cases)
        return self._verdict.report(findings, gaps, stalled, exit_code)

    def _write(self, report: Report) -> None:
        if self._report_dir is None or report == self._written:
            return
        try:
            write_report(report, self._report_dir)
            self._written = report
        except OSError as error:
            if "unwritable" not in self._shown:
                self._shown.add("unwritable")
                say(f"cannot write the report in {self._report_dir}: {error.strerror}")


def _vanished(state: RankState) -> bool:
    return state.ending is not None and state.ending.kind == "vanished"


def _is_retry(attempt: Attempt, earlier: Attempt) -> bool:
    if attempt.job.startswith("spawn/"):
        return attempt.job == earlier.job
    commands = [{member.process.command for member in one.members.values()} for one in (attempt, earlier)]
    return not commands[0].isdisjoint(commands[1])


def _wait_key(evidence: Evidence) -> Hashable:
    """The place of a stall: who is late, and where the others wait. The late rank's own line may keep changing."""
    if evidence.stall:
        return tuple(rank.rank for rank in evidence.stall.late), evidence.stall.waits[0].call.stack
    return tuple((wait.rank, wait.call.stack) for wait in evidence.cycle.waits) if evidence.cycle else ()
