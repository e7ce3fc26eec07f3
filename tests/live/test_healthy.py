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
    "a_backend_written_in_python": 2,
    "simulates_a_larger_job_first": 2,
    "ranks_take_turns": 2,
    "signal_handler_raises": 1,
    "many_calls": 1 if ON_GPU else 2,
}


@pytest.mark.parametrize(("name", "size"), SCENARIOS.items())
def test_healthy_job_is_untouched(start, name, size):
    guarded = start(watched(f"healthy.{name}", size))
    assert guarded.wait() == 0, guarded.stderr
    report, output = guarded.report, guarded.stdout
    assert report["status"] == "ok", guarded.stderr
    if name != "signal_handler_raises":  # which makes the guard switch itself off, and say so
        assert (report["gaps"], {found["severity"] for found in report["findings"]} - {"note"}) == ([], set())
        assert ON_GPU or "rankdoctor" not in guarded.stderr, guarded.stderr
    plain = start([sys.executable, HARNESS, f"healthy.{name}", str(size)])
    assert plain.wait() == 0, plain.stderr
    assert "result" in output
    assert output == plain.stdout
