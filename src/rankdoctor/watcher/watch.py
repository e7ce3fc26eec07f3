"""Watches one job from start to end: follows its records, tells the user, keeps the report and stops it on proof."""

import time
from collections.abc import Mapping

from rankdoctor.launch.options import Options
from rankdoctor.model.evidence import Evidence
from rankdoctor.model.report import Report
from rankdoctor.watcher.attempt import Attempt
from rankdoctor.watcher.case import Case
from rankdoctor.watcher.judge import Limits
from rankdoctor.watcher.outcome import Outcome, outcome_of
from rankdoctor.watcher.process import Process
from rankdoctor.watcher.records import Records
from rankdoctor.watcher.speaker import Speaker
from rankdoctor.watcher.stopping import Stopper, kill_if_stopped_and_told
from rankdoctor.watcher.verdict import Verdict

_LONGEST_TICK_S = 1.0
"""A longer pause means that we were suspended, most likely with the job, and does not count as waiting."""
_SHUTDOWN_S = 60.0
"""A job that outlives a signal by this long, with every rank alive, has shrugged it off."""
_NO_RANK = "no rank was seen: the command ran no torch.distributed job that the guard could reach"


class Watch:
    def __init__(self, folder: str, options: Options, environment: Mapping[str, str], streams: dict[int, int]) -> None:
        self.records = Records(folder)
        self._options = options
        self._streams = streams
        self._limits = Limits(options.stall_notice_s, options.stall_timeout_s)
        self._stopper = Stopper(options.stop_grace_s)
        self._speaker = Speaker(options.report_dir, options.speaks)
        self._verdict = Verdict(environment)
        self._cases: dict[Attempt, Case] = {}
        self._before_ranks = Outcome()
        self._rank_pids: set[int] = set()
        self._clock_s = 0.0
        self._ticked_at = time.monotonic()
        self._signalled_s: float | None = None
        for warning in options.warnings:
            self._speaker.show(warning)

    def tick(self) -> None:
        now = time.monotonic()
        self._clock_s += min(now - self._ticked_at, _LONGEST_TICK_S)
        self._ticked_at = now
        self.records.follow(self._clock_s)
        for attempt in list(self.records.attempts):
            if attempt not in self._cases and attempt.members:
                self._open_case(attempt)
        for case in list(self._cases.values()):
            self._advance(case)
        self._stopper.tick()

    def interrupted(self, number: int) -> None:
        """The job is about to be signalled. What follows is its shutdown, so note how things stand."""
        if self._signalled_s is None:
            self._signalled_s = self._clock_s
            self.tick()
            for case in self._cases.values():
                case.at_signal = case.judge.interrupt(self._clock_s, number)

    def finish(self, exit_code: int) -> Report:
        """Clean up after a failed job, then write and print the report."""
        self.tick()
        for case in self._cases.values():
            self._update(case, case.conclude(self._clock_s, exit_code, self._add_output), announce=False)
        if exit_code and not self._cases and not self._before_ranks.findings:
            self._before_ranks = outcome_of(self._add_output(Evidence(), {}))
        report = self._report(exit_code)
        if exit_code or any(case.stopped for case in self._cases.values()):
            self._stopper.sweep(self._rank_pids)
        self._speaker.write(report)
        if report.status != "ok" or any(finding.severity != "note" for finding in report.findings):
            self._speaker.show(report)
        elif not self._rank_pids:
            self._speaker.say(_NO_RANK)
        return report

    def _add_output(self, evidence: Evidence, processes: dict[int, Process]) -> Evidence:
        from rankdoctor.watcher.output import with_output  # a healthy job never needs the log reader

        return with_output(evidence, processes, self.records.launcher_errors, self._streams)

    def _open_case(self, attempt: Attempt) -> None:
        for earlier, case in list(self._cases.items()):
            if earlier.alive:
                continue
            outcome = case.conclude(self._clock_s, None, self._add_output)
            if _is_retry(attempt, earlier) or not outcome.findings:
                for finding in outcome.findings[:1]:
                    self._speaker.show(self._verdict.remember(finding, "before a restart"))
                del self._cases[earlier]
                self.records.release(earlier)
                self._streams = {}  # they hold the earlier attempt's errors
        self._cases[attempt] = Case(attempt, self._limits)
        self._speaker.write(self._report(None))

    def _advance(self, case: Case) -> None:
        processes = list(case.processes.values())
        self._rank_pids.update(process.pid for process in processes)
        if self._signalled_s is not None or case.outcome.findings:
            for process in processes:
                kill_if_stopped_and_told(process)
        if self._signalled_s is not None:
            if self._clock_s - self._signalled_s > _SHUTDOWN_S and all(process.alive for process in processes):
                self._signalled_s = case.at_signal = None
        elif case.stopped:  # a rank may have started since
            self._stopper.stop(processes, ())
        elif outcome := case.tick(self._clock_s, self._add_output):
            self._act(case, outcome)
            if not outcome.findings and not case.judge.is_settling:
                self.records.remove_files(list(case.attempt.release_finished_channels()))

    def _act(self, case: Case, outcome: Outcome) -> None:
        allowed = self._options.on_fault == "stop" or bool(outcome.wait)  # a wait is stopped only by --stall-timeout
        case.stopped = outcome.stop and allowed and case.attempt.alive
        self._update(case, outcome, announce=case.attempt.alive and not case.stopped)
        self._speaker.write(self._report(None))
        if case.stopped:
            self._speaker.say(f"stopping the job: {outcome.findings[0].summary}")
            blocked = [process for rank, process in case.processes.items() if rank in outcome.waiting]
            self._stopper.stop(case.processes.values(), blocked)

    def _update(self, case: Case, outcome: Outcome, announce: bool) -> None:
        earlier, case.outcome = case.outcome, outcome
        if earlier.wait and earlier.wait != outcome.wait and self._speaker.is_new(("ended", earlier.wait)):
            self._verdict.remember(earlier.findings[0], "ended")
            if announce and not outcome.findings:
                self._speaker.say("the wait has ended, and the job is running again")
        for finding in outcome.findings if announce else ():
            # A failure is shown at the end, after the launcher's own messages.
            key = outcome.wait or (finding.cause, finding.severity, finding.locations[:1])
            if (finding.severity == "warning" or outcome.stop) and self._speaker.is_new(key):
                self._speaker.show(finding)
        for gap in outcome.gaps if announce else ():
            if "switched itself off" in gap and self._speaker.is_new("off"):
                self._speaker.say(f"{gap}; the job carries on")

    def _report(self, exit_code: int | None) -> Report:
        outcomes = [*(case.outcome for case in self._cases.values()), self._before_ranks]
        findings = [*(finding for outcome in outcomes for finding in outcome.findings), *self._options.warnings]
        gaps = [gap for outcome in outcomes for gap in outcome.gaps]
        if exit_code is not None and not self._rank_pids and not self._before_ranks.findings:
            gaps.insert(0, _NO_RANK)
        if exit_code and not findings and not gaps:
            gaps.append(f"the command ended with code {exit_code}, but no rank was seen to fail")
        return self._verdict.report(findings, gaps, any(outcome.wait for outcome in outcomes), exit_code)


def _is_retry(attempt: Attempt, earlier: Attempt) -> bool:
    if attempt.job.startswith("spawn/"):
        return attempt.job == earlier.job
    commands = [{member.process.command for member in one.members.values()} for one in (attempt, earlier)]
    return not commands[0].isdisjoint(commands[1])
