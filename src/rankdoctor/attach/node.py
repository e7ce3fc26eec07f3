"""What `attach --slurm-job` runs on each node: `python -m rankdoctor.attach.node JOB SECONDS STEP`."""

import os
import sys

from rankdoctor.attach.jobs import slurm_jobs
from rankdoctor.attach.observe import observe
from rankdoctor.attach.slurm import to_lines


def main() -> None:
    number, seconds, step = sys.argv[1:]
    jobs = [job for job in slurm_jobs(int(number)) if not step or job.step == f"{number}.{step}"]
    # RAS answers for the whole job, and asks every rank to do so: once is enough.
    asks_ras = os.environ.get("SLURM_PROCID") == "0"
    for line in to_lines([observe(job, float(seconds), asks_ras) for job in jobs]):
        print(line)


if __name__ == "__main__":
    main()
