import json

import pytest
from rigs import TWO_HOSTS


@pytest.fixture
def hosts(start, tmp_path):
    class Hosts:
        def start(self, command, network="healthy"):
            rig = [str(TWO_HOSTS), network, "--", "bash", "-c", f"{command}; echo $? > code$HOST_INDEX"]
            self.job = start(["env", "-u", "GLOO_SOCKET_IFNAME", *rig], env={"RIG_TIMEOUT": "120"})
            return self

        def run(self, command, network="healthy"):
            assert self.start(command, network).job.wait() == 0, self.logs
            return self

        def report(self, host):
            path = tmp_path / f"out{host}" / "report.json"
            return json.loads(path.read_text()) if path.exists() else {"status": None, "findings": []}

        def log(self, host):
            return (tmp_path / f"host{host}.log").read_text(errors="replace")

        @property
        def logs(self):
            return self.log(0) + self.log(1)

        @property
        def codes(self):
            return [int((tmp_path / f"code{host}").read_text()) for host in (0, 1)]

        def common_finding(self):
            findings = [self.report(host)["findings"][:1] for host in (0, 1)]
            assert findings[0] and findings[0] == findings[1], self.logs
            assert all(findings[0][0]["summary"] in self.log(host) for host in (0, 1))
            return findings[0][0]

    return Hosts()
