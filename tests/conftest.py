import pytest
from live.launching import Job


@pytest.fixture
def start(tmp_path):
    """Starts a command in the test's folder, and ends whatever is left of it afterwards."""
    jobs = []

    def start_job(command, **options):
        jobs.append(Job(tmp_path, command, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.end()
