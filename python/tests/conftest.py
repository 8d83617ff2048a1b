import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import chainprobe

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "fixtures"


@pytest.fixture(autouse=True)
def desk(tmp_path, tmp_path_factory, monkeypatch):
    """Each test runs in an empty folder, with no hub and a cache of the tests' own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CHAINPROBE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def fixtures():
    return FIXTURES


@pytest.fixture(scope="session")
def model():
    """Random weights: 4 blocks of width 40, with 4 heads. Its tokenizer adds a BOS."""
    return chainprobe.load(FIXTURES / "llama", device="cpu", quiet=True)


@pytest.fixture
def printed():
    """What the command line prints. `@name` is a fixture."""

    def run(line):
        words = [str(FIXTURES / word[1:]) if word.startswith("@") else word for word in shlex.split(line)]
        done = subprocess.run([sys.executable, "-m", "chainprobe", *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def cli(printed):
    return lambda line: json.loads(printed(f"{line} --json --quiet"))
