"""A script is passed its local rank only if it declares the flag and has no other way to learn it."""

import os

import pytest
from live.launching import RANKDOCTOR

from rankdoctor.launch.legacy import expected_flag

DECLARES = "parser.add_argument('--local_rank', type=int)\n"
IN_FUNCTION = f"def get_args():\n    {DECLARES}"

EXPECTS = {
    "in the script": {"train.py": DECLARES},
    "after a short form": {"train.py": "parser.add_argument('-l', '--local_rank')"},
    "click": {"train.py": "@click.option('--local_rank')\ndef main(local_rank): ...\nmain()"},
    "in a sibling": {"train.py": "import opts\nopts.get_args()", "opts.py": IN_FUNCTION},
    "renamed on import": {"train.py": "from opts import get_args as parse\nparse()", "opts.py": IN_FUNCTION},
    "in a package": {"train.py": "from lib import opts\nopts.get_args()", "lib/opts.py": IN_FUNCTION},
    "only writes the variable": {"train.py": DECLARES + "os.environ['LOCAL_RANK'] = str(args.local_rank)"},
    "the variable in a comment": {"train.py": DECLARES + "# not from LOCAL_RANK"},
    "an unused reader": {"train.py": "import env\n" + DECLARES, "env.py": "def rank(): return getenv('LOCAL_RANK')"},
    "required": {"train.py": "parser.add_argument('--local_rank', required=True)\nos.getenv('LOCAL_RANK')"},
}
DOES_NOT = {
    "no flag": {"train.py": "print('hello')"},
    "only mentions it": {"train.py": "# --local_rank\nprint('--local_rank')"},
    "reads the variable": {"train.py": "parser.add_argument('--local_rank', default=os.getenv('LOCAL_RANK'))"},
    "reads it two imports away": {
        "train.py": "import lib\nlib.setup()\n" + DECLARES,
        "lib/__init__.py": "from .env import setup",
        "lib/env.py": "import lib\ndef setup(): return os.environ['LOCAL_RANK']",
    },
    "leaves it to Accelerate": {"train.py": DECLARES + "accelerate.Accelerator()"},
    "a sibling that is not imported": {"train.py": "import os", "other.py": DECLARES},
    "a sibling's unused parser": {"train.py": "from opts import seed", "opts.py": IN_FUNCTION},
    "a sibling's own main": {"train.py": "import tool", "tool.py": f"if __name__ == '__main__':\n    {DECLARES}"},
    "a subcommand's flag": {"train.py": "parser = commands.add_parser('fit')\n" + DECLARES},
    "a syntax error": {"train.py": DECLARES + "def ("},
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return str(folder / "train.py")


@pytest.mark.parametrize("spelling", ["--local_rank", "--local-rank"])
@pytest.mark.parametrize("case", EXPECTS)
def test_the_declared_spelling_is_passed(tmp_path, case, spelling):
    files = {name: text.replace("--local_rank", spelling) for name, text in EXPECTS[case].items()}
    assert expected_flag(write(tmp_path, files), False, []) == spelling


@pytest.mark.parametrize("case", DOES_NOT)
def test_nothing_is_passed(tmp_path, case):
    assert expected_flag(write(tmp_path, DOES_NOT[case]), False, []) is None


def test_a_value_on_the_command_line_stands(tmp_path):
    assert expected_flag(write(tmp_path, {"train.py": DECLARES}), False, ["--local_rank=3"]) is None


def test_a_module_is_found_without_importing_it(tmp_path, monkeypatch):
    write(tmp_path, {"app/__init__.py": "raise SystemExit", "app/fit.py": "from . import o", "app/o.py": DECLARES})
    monkeypatch.chdir(tmp_path)
    assert expected_flag("app.fit", True, []) == "--local_rank"


def test_a_script_in_a_pipe_is_left_for_python(tmp_path):
    os.mkfifo(tmp_path / "train.py")
    assert expected_flag(str(tmp_path / "train.py"), False, []) is None


@pytest.mark.parametrize(
    ("flag", "printed"), [("--share-gpu", "['--local_rank=0', 'data']"), ("--use_env", "['data']")]
)
def test_what_the_workers_receive(start, tmp_path, flag, printed):
    script = "import argparse, os, sys\nparser = argparse.ArgumentParser()\n" + DECLARES
    path = write(tmp_path, {"train.py": script + "os.write(1, f'{sys.argv[1:]}\\n'.encode())"})
    job = start([*RANKDOCTOR, "run", "--standalone", "--nproc_per_node=2", flag, path, "data"])
    assert (job.wait(), job.stdout.splitlines()) == (0, [printed, printed]), job.stderr
