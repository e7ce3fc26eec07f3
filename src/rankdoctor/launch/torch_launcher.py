"""Runs torch's own torchrun, in a child process, after turning wrong use into one clear line."""

import importlib.util
import os
import shutil
import sys
from typing import Any, NoReturn

from rankdoctor.cluster import relay
from rankdoctor.model.errors import BAD_INPUT_EXIT_CODE
from rankdoctor.model.text import printable
from rankdoctor.wire import names


def main() -> None:
    sys.argv[0] = "torchrun"
    try:
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import record
    except Exception as error:
        _refuse(f"torch.distributed cannot be imported: {error}")
    parser = run.get_args_parser()
    parser.error = lambda message: _refuse(_reworded(message, parser))
    arguments = parser.parse_args()
    _check_script(arguments)
    configure = run.config_from_args

    def configure_or_refuse(given: Any) -> Any:
        try:
            return configure(given)
        except (ValueError, AssertionError, RuntimeError, OSError) as error:
            _refuse(f"torchrun cannot use these flags: {error or 'check --nnodes and --max-restarts'}")

    run.config_from_args = configure_or_refuse
    with relay.alongside(arguments):
        record(run.run)(arguments)


def _reworded(message: str, parser: Any) -> str:
    known = [flag for action in parser._actions for flag in action.option_strings]
    for word in sys.argv[1:] if "required: training_script" in message else ():
        if word.startswith("--") and not any(flag.startswith(word.partition("=")[0]) for flag in known):
            return f"unrecognized arguments: {word}"
    return "name the script to run" if "required: training_script" in message else message


def _check_script(arguments: Any) -> None:
    script = arguments.training_script
    if arguments.no_python and not arguments.run_path:
        if not arguments.module and shutil.which(script) is None:
            _refuse(f"no such program, or it is not executable: {script}")
    elif arguments.module and not arguments.run_path:
        if "PYTHON_EXEC" not in os.environ and not _is_importable(script.partition(".")[0]):
            _refuse(f"no such module: {script}")
    elif not os.path.exists(script):
        _refuse(f"no such script: {script}")
    elif not os.access(script, os.R_OK):
        _refuse(f"cannot read the script {script}")


def _is_importable(name: str) -> bool:
    sys.path.insert(0, "")
    try:
        return bool(name) and importlib.util.find_spec(name) is not None
    finally:
        del sys.path[0]


def _refuse(message: str) -> NoReturn:
    print(f"rankdoctor: {printable(message)}", file=sys.stderr)
    if folder := os.environ.get(names.FOLDER_ENV):
        os.mkdir(names.refusal_path(folder))
    sys.exit(BAD_INPUT_EXIT_CODE)
