"""Whatever happens to the guard or the watcher, the job finishes with its result."""

import shutil
import signal

import psutil

from live.launching import watched

RESULT = "result 2.000000\n"


def start_paused_job(start, tmp_path):
    job = start(watched("stalls.sleeps_until_released", 2, "--stall-notice", "1"), env={"TMPDIR": str(tmp_path)})
    job.until(lambda: job.report["status"] == "stalled")
    return job, next(tmp_path.glob("rankdoctor-*"))


def test_the_watcher_is_killed(start, tmp_path):
    job, _ = start_paused_job(start, tmp_path)
    job.process.send_signal(signal.SIGKILL)
    job.wait()
    (tmp_path / "release").touch()
    psutil.wait_procs(job.processes(), 60)
    assert job.stdout == RESULT


def test_the_records_are_deleted(start, tmp_path):
    job, records = start_paused_job(start, tmp_path)
    assert records.stat().st_mode & 0o077 == 0
    shutil.rmtree(records)
    (tmp_path / "release").touch()
    assert (job.wait(), job.stdout, job.report["status"]) == (0, RESULT, "ok"), job.stderr
    assert "switched itself off" in job.report["gaps"][0]


def test_the_journal_is_damaged(start, tmp_path):
    job, records = start_paused_job(start, tmp_path)
    with (records / "journal").open("ab") as journal:
        journal.write(b'\xff\x00{"kind": "ring"}\n[]\n{"kind": "site", "site": 1, "frames": 7}\n{"kind": "cla')
    (tmp_path / "release").touch()
    assert (job.wait(), job.stdout, job.report["status"]) == (0, RESULT, "ok"), job.stderr
