"""Makes a Python environment that has SGLang, once, under the venv.

It sees the venv's packages, which gives it kvpool, pytest and the CPU build of torch. SGLang and
the versions that it needs of other packages are installed only in it.
"""

import fcntl
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

VERSION = "1.0.1"
TESTS = Path(__file__).parents[2]
FOLDER = Path(sys.prefix, "test-environments", f"sglang=={VERSION}")
# What SGLang imports on a CPU. Its own list of requirements would install CUDA.
_REQUIREMENTS = """
    aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 cloudpickle compressed-tensors==0.18.0 dill
    distro easydict einops fastapi gguf interegular IPython jsonschema llguidance>=1.7.6,<2
    meteorjson>=3.13,<4 msgspec ninja openai==2.8.0 openai-harmony==0.0.4 partial_json_parser pillow
    psutil pybase64 pydantic python-dateutil python-multipart pyzmq regex requests scipy
    sentencepiece setproctitle setuptools soundfile tiktoken tokenizers==0.23.2 torch==2.13.0 tqdm
    transformers==5.19.0 uvicorn watchfiles xgrammar==0.2.9 xxhash zstandard
"""
_WITHOUT_THEIR_REQUIREMENTS = f"sglang=={VERSION} torchvision==0.28.0"


def python():
    """Returns the path of the environment's Python. The first call installs everything."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    executable, stamp = FOLDER / "bin/python", FOLDER / "installed"
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another process of this run may be installing it.
        if not stamp.exists():
            _install(executable)
            stamp.touch()
    return str(executable)


def variables():
    """The environment variables for a process that imports SGLang."""
    return os.environ | {
        "PATH": f"{FOLDER / 'bin'}{os.pathsep}{os.environ['PATH']}",  # For ninja.
        "PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS.parent))),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",  # Otherwise it probes a public address to learn its own.
        "SGLANG_CACHE_DIR": str(FOLDER / "cache"),
        "TORCH_EXTENSIONS_DIR": str(FOLDER / "extensions"),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin are ten times slower on a shared core.
        # The outer venv's plugins may be in packages of which this one has another version.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_timeout",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
    }


def _install(executable):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", FOLDER], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(FOLDER)}))
    outer = sysconfig.get_path("purelib")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({outer!r})\n")
    pip = [executable, "-m", "pip", "install", "-qq", "--no-compile", "--no-warn-conflicts"]
    if subprocess.run([*pip, "--no-deps", *_WITHOUT_THEIR_REQUIREMENTS.split()]).returncode:
        pytest.skip("pip cannot download SGLang")
    # The index answers, so a failure here is a conflict. A skip would hide it, and every test.
    subprocess.run([*pip, *_REQUIREMENTS.split()], check=True)
