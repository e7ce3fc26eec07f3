"""`explain --redact`."""

import json
import re
from dataclasses import replace

import pytest
from explain.explaining import CASES, explain, invoke, verdict
from markdown_it import MarkdownIt

from rankdoctor.cluster.outcomes import wiring_outcome
from rankdoctor.model.report import Finding, Location, Quote, Report
from rankdoctor.model.wiring import Contact, Layout, Wiring
from rankdoctor.report.json_format import to_json
from rankdoctor.report.markdown import to_markdown
from rankdoctor.report.redaction import redacted
from report.samples import cluster, everything, with_text

FINDING = Finding("cuda-oom", "error", "likely", "", "")
KEY = "0123456789abcdef" * 2


def cleaned(text):
    return (
        redacted(Report("failed", (replace(FINDING, evidence=(Quote("job.log", 1, text),)),)))
        .findings[0]
        .evidence[0]
        .text
    )


REPLACED = {
    "Zeus:12:13 [0] NCCL INFO on zeus.lab.example.edu": "<host1>:12:13 [0] NCCL INFO on <host1>",
    "srun: error: ml-a07: task 3; ml-a08, ml-a[01-16]": "srun: error: <host1>: task 3; <host2>, <host3>",
    "trying to connect to (zeus, 29500)": "trying to connect to (<host1>, 29500)",
    "failed to connect to [zeus]:29500": "failed to connect to [<host1>]:29500",
    "MASTER_ADDR=zeus --rdzv-endpoint hera:29400": "MASTER_ADDR=<host1> --rdzv-endpoint <host2>:29400",
    "Mar  4 09:12:44 zeus kernel: Xid 79": "Mar  4 09:12:44 <host1> kernel: Xid 79",
    "[a83f5d20c6e7:771  :0:846] ip-10-1-2-3": "[<host1>:771  :0:846] <host2>",
    "10.1.2.3<80>, [::ffff:10.1.2.3]:1, 10.1.2.4.": "<address1><80>, [::ffff:<address1>]:1, <address2>.",
    "fe80::a:1%ib0<80> [2001:db8:0:0:1:2:3:4]:5": "<address1>%ib0<80> [<address2>]:5",
    "link 0c:42:a1:00:17:ab, 0C-42-A1-00-17-AC": "link <mac1>, <mac2>",
    "guid 0c42:a103:0017:abcd": "guid <address1>",
    "GPU-5fd3a1c2-1111-2222-3333-0123456789ab on it": "<gpu1> on it",
    "/home/alice/llm/a.py:3 /home/alice/llm/b.py alice_run": "<folder1>/a.py:3 <folder1>/b.py <user1>_run",
    "'/Users/Al Ice/My Runs/a.py', line 3": "'<folder1>/a.py', line 3",
    r"C:\Users\alice\a.py": r"<folder1>\a.py",
    "in /scratch/alice/run7 and ~/data/x and data/acme/x.pt": "in <folder1> and <folder2> and <folder3>/x.pt",
    "/home/al/env/lib/site-packages/torch/nn/module.py": "<folder1>/site-packages/torch/nn/module.py",
    "mail alice@example.org": "mail <user1>",
    "s3://acme/run.pt, https://al:pw@example.org/a?b=c": "<url1>, <url2>",
    f"wandb.login(key='{KEY}')": "wandb.login(key='<secret1>')",
    f"token hf_{KEY} or sk-{KEY}": "token <secret1> or <secret2>",
    "['--hub_token', 'abc'] --password def": "['--hub_token', '<secret1>'] --password <secret2>",
    "connect(password='a b', api_key=abc)": "connect(password='<secret1>', api_key=<secret2>)",
    "Authorization: Bearer abc.def-ghi": "Authorization: Bearer <secret1>",
    "with wJa1rXUtnFEMI/K7MDENG+bPxRfiCY9EXAMPLE2KEY": "with <secret1>",
    "at tcp://zeus.acme.co:29500 or tcp://al:pw@hera:1": "at tcp://<host1>:29500 or <url1>",
    "Failed to resolve 'store.acme.tech'; HTTP://ACME.TECH/al": "Failed to resolve '<host1>'; <url1>",
    "srun: error: cn[012-015]: tasks 0-3": "srun: error: <host1>: tasks 0-3",
    "/dev/shm/alice/acme/a.bin /pytorch/alice/a.py": "/dev/shm/<folder1>/a.bin <folder2>/a.py",
    r"$SCRATCH/alice/a.pt \\files\alice\a.py": r"<folder1>/a.pt <folder2>\a.py",
    "No such file: '/data/Al Ice/scan'": "No such file: '<folder1>'",
    "login(key='abc') --wandb_key def auth='ghi'": "login(key='<secret1>') --wandb_key <secret2> auth='<secret3>'",
    "{'Authorization': 'Token abc'} &X-Amz-Signature=def": "{'Authorization': 'Token <secret1>'} "
    "&X-Amz-Signature=<secret2>",
    "arn:aws:iam::123456789012:user/alice is refused": "<id1> is refused",
}


@pytest.mark.parametrize("text", REPLACED)
def test_replaced(text):
    assert cleaned(text) == REPLACED[text]


@pytest.mark.parametrize(
    "text",
    [
        "127.0.1.1, 0.0.0.0, [::]:29500, ::1 and localhost<80> at 09:12:44.123 on 0000:3b:00.0",
        "c10d::ProcessGroupNCCL::abort() in transport/net_ib.cc:93, NCCL version 2.28.9, via P2P/CUMEM and NET/IB/0",
        "torch.distributed.DistBackendError: /dev/shm/nccl-a is full; see /etc/hosts; rank 3 on cuda:0 in self.net",
        "max_tokens=512, tokenizer: bert, KeyError: 'key', DistributedDataParallelWrapperV2",
        "pad_token=0, eos_token='</s>', Wav2Vec2ForSequenceClassification, No module named 'skimage.io'",
        "cuDNN 9.1.0.70, nvidia-cublas-cu12 12.4.5.8, tcp://localhost:29500, params[11], /pytorch/aten/src/a.cu:3",
        "wait timeout after 20000ms, keys: /default_pg/0//cuda//0",
    ],
)
def test_kept(text):
    assert cleaned(text) == text


def test_a_thing_has_one_stand_in_throughout():
    places = (Location("my runs/acme/train.py", 4, (1,)),)
    finding = replace(FINDING, summary="hera died at my runs/acme/train.py:4", hosts=("zeus", "hera"), locations=places)
    (found,) = redacted(Report("failed", (finding,))).findings
    assert (found.summary, found.hosts) == ("<host1> died at <folder1>/train.py:4", ("<host2>", "<host1>"))
    assert found.locations[0].file == "<folder1>/train.py"


@pytest.mark.parametrize(
    "code", ['init(init_method="tcp://zeus:1")', 'os.environ["MASTER_ADDR"] = "zeus"', "TCPStore(host_name='zeus')"]
)
def test_a_host_that_only_the_source_names(code):
    finding = replace(FINDING, locations=(Location("train.py", 4, (1,), code),))
    assert redacted(Report("failed", (finding,))).findings[0].locations[0].code == code.replace("zeus", "<host1>")


def test_a_check_of_a_cluster():
    text = to_json(redacted(Report("ok", inspection=cluster(20, 2))))
    assert not re.search(r"gpu-\d|10\.0\.0", text) and len(set(json.loads(text)["inspection"]["rank_hosts"])) == 20


@pytest.mark.parametrize("how", ["refused", "unresolved", "silent", "no-route", "not-a-store"])
def test_a_master_that_only_the_verdict_names(how):
    findings = wiring_outcome(
        Wiring(contact=Contact(Layout("zeus", "hera", 29500, hosts_store=False), how, 9))
    ).findings
    report = Report("failed", findings)
    assert "hera" in to_json(report) and not re.search("zeus|hera", to_json(redacted(report)))


def test_every_case_keeps_its_verdict_and_advice_and_loses_its_hosts():
    for name, case in CASES.items():
        plain, hidden = explain("-", "--hung", stdin=case.text), explain("-", "--hung", "--redact", stdin=case.text)
        assert verdict(hidden) == verdict(plain) and hidden["next_steps"] == plain["next_steps"], name
        private = re.findall(r"([\w.-]+):\d+:\d+ \[\d\] NCCL|\b((?:10|172|192)(?:\.\d+){3})|/home/(\w+)", case.text)
        words = set(re.findall(r"[\w.-]*\w", json.dumps(hidden)))
        assert words.isdisjoint({"".join(found) for found in private} - {"host", "node", "user"}), name


def test_the_page_and_the_post_are_redacted_together(tmp_path):
    log = tmp_path / "zeus.log"
    log.write_text("zeus:1:1 [0] NCCL WARN Connect to 172.17.0.2<4000> failed : Connection refused\n")
    code, post = invoke("--redact", "--html", tmp_path / "page.html", log)
    assert code == 1 and post.startswith("### rankdoctor: failed") and "<folder1>/<host1>.log:1" in post
    assert not re.search(rf"zeus|172\.17|{tmp_path.name}", post + (tmp_path / "page.html").read_text())


@pytest.mark.parametrize("markup", ["```", "\n````\n# a", "~~~ <img src=x> [a](b) @all", "\r> *a*\u2028```"])
def test_markup_stays_text(markup):
    def shape(report):
        tokens = MarkdownIt().parse(to_markdown(report))
        return [(token.type, "" if token.type == "fence" else token.content) for token in tokens]

    marked = with_text(everything(), lambda text: markup + text + markup)
    assert shape(marked) == shape(everything())
