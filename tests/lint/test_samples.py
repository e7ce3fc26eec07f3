"""Every sample gives exactly the findings that are marked in it, however it was saved."""

import pytest

from lint.linting import SAMPLES, lint, places
from rankdoctor.diagnose.catalogue import catalogue


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_gives_its_marked_findings(name, tmp_path):
    report = lint(SAMPLES[name].write(tmp_path))
    assert (places(report), report["gaps"]) == (SAMPLES[name].expected, [])
    assert {finding["cause"] for finding in report["findings"]} <= set(catalogue())
    assert (report["status"] == "failed") == any("error" in place for place in SAMPLES[name].expected)


def test_windows_editors_change_nothing_but_shell_scripts(tmp_path):
    def as_on_windows(name, text):
        return text.replace("\n", "\r\n").encode("utf-8-sig") if name.endswith((".py", ".yaml")) else text.encode()

    for index, (name, sample) in enumerate(SAMPLES.items()):
        assert places(lint(sample.write(tmp_path / str(index), as_on_windows))) == sample.expected, name
