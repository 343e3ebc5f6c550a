"""Runs code where vLLM, transformers and peft are installed, and Paddle is not."""

import functools
import inspect
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[1]
ENVIRONMENT = ROOT / ".venv-serving"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
_OFFLINE |= {"DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_CALL = """
if __name__ == "__main__":
    import json, pathlib
    result = {name}(*json.loads(pathlib.Path("arguments.json").read_text()))
    pathlib.Path("result.json").write_text(json.dumps(result))
"""


@functools.cache
def _python():
    with FileLock(ROOT / ".venv-serving.lock"):
        setup = ROOT / "scripts/setup_serving.sh"
        subprocess.run([setup], env=os.environ | {"PYTHON": sys.executable}, check=True)
    return ENVIRONMENT / "bin/python"


def in_serving(function, *arguments):
    """Call a function there, in a new process, which takes some seconds: give it all your folders at once.

    The function imports all that it uses. Its arguments and result travel as JSON, and paths as text.
    """
    return _call(textwrap.dedent(inspect.getsource(function)), function.__name__, arguments)


def script_in_serving(path, *arguments):
    """The same for the function `main` of a file that can't be imported here."""
    return _call(Path(path).read_text(), "main", arguments)


def _call(source, name, arguments):
    environment = os.environ | _OFFLINE
    # The environment is installed without bytecode, so the first call leaves it for the others.
    for variable in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        environment.pop(variable, None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "call.py").write_text(source + _CALL.format(name=name))
        (folder / "arguments.json").write_text(json.dumps(arguments, default=os.fspath))
        environment["HF_MODULES_CACHE"] = environment["VLLM_CACHE_ROOT"] = str(folder / "cache")
        subprocess.run([_python(), "call.py"], cwd=folder, env=environment, check=True)
        return json.loads((folder / "result.json").read_text())
