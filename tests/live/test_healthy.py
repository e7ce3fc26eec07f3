"""A correct job gives the same output and exit code under the guard as without it, and hears nothing from us."""

import sys

import pytest

from live.launching import HARNESS, ON_GPU, watched

SCENARIOS = {
    "legal_differences": 3,
    "ddp_features": 2,
    "uneven_inputs_with_join": 3,
    "two_models_on_two_groups": 2,
    "compression_hook": 2,
    "activation_checkpointing": 2,
    "fsdp_and_dtensor": 2,
    "compiled": 2,
    "sends_and_receives": 3,
    "tags_and_any_source": 3,
    "a_thread_breaks_the_cycle": 2,
    "groups_come_and_go": 3,
    "many_calls": 1 if ON_GPU else 2,
}


@pytest.mark.parametrize(("name", "size"), SCENARIOS.items())
def test_healthy_job_is_untouched(start, name, size):
    guarded = start(watched(f"healthy.{name}", size))
    assert guarded.wait() == 0, guarded.stderr
    report, output = guarded.report, guarded.stdout
    assert (report["status"], report["findings"], report["gaps"]) == ("ok", [], []), guarded.stderr
    assert guarded.stderr.count("rankdoctor") == ON_GPU, guarded.stderr
    plain = start([sys.executable, HARNESS, f"healthy.{name}", str(size)])
    assert plain.wait() == 0, plain.stderr
    assert "result" in output
    assert output == plain.stdout
