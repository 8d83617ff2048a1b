"""The package as a guest in someone else's process."""

import _thread
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import chainprobe

# Hours of work.
ENDLESS = dict(layer=1, steps=1_000_000, max_depth=2, kl=0, no_eval=True)

HOST = """
import ctypes, os, re, sys
import numpy

libc = ctypes.CDLL(None)
libc.getenv.restype = ctypes.c_char_p
libc.malloc.restype = ctypes.c_void_p

def state():
    # glibc catches one signal of its own, above the first 31, once there is a second thread.
    masks = re.findall(r"Sig(?:Ign|Cgt):\\s+(\\w+)", open("/proc/self/status").read())
    # The binary's allocator takes even a large block from the heap, which lies under the mapped libraries.
    is_mapped = libc.malloc(1 << 28) % 4096 == 16
    return [int(mask, 16) % 2**31 for mask in masks], libc.getenv(b"RAYON_NUM_THREADS"), dict(os.environ), is_mapped

before = state()
import chainprobe
chainprobe.load(sys.argv[1], threads=1).reach(depths=1, n=2)
assert state() == before, (state(), before)
assert not {"pandas", "torch", "IPython"} & set(sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_signals_allocator_and_environment_are_left_alone(fixtures):
    subprocess.run([sys.executable, "-c", HOST, fixtures / "llama"], check=True)


def test_another_thread_runs_meanwhile_and_an_interrupt_leaves_the_model_usable(model):
    before = model.reach(depths=1, n=3)["items"]

    def interrupt_once_training():
        while not any(Path("out/.progress").glob("*")):
            threading.Event().wait(0.01)
        _thread.interrupt_main()

    threading.Thread(target=interrupt_once_training, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        model.train(**ENDLESS, out="out")
    for worker in (thread for thread in threading.enumerate() if thread.name == "chainprobe"):
        worker.join(60)
        assert not worker.is_alive()
    assert model.reach(depths=1, n=3)["items"] == before


def test_threads_share_a_model(model):
    def items(seed):
        return model.reach(depths=[1, 2], n=5, seed=seed)["items"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(items, range(8))) == [items(seed) for seed in range(8)]


def test_an_edit_may_use_the_model(model):
    seen = []

    def look(stream):
        seen.append(model.unembed(stream).argmax(-1))
        return stream

    batch = model.batch()
    read = batch.predict(batch.branch(batch.prompt("K = bear"), chainprobe.Edit.map("resid.4", -1, look)))
    assert model.run(batch)[read].top == seen[0][0]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_refused_and_does_not_hang(model):
    def child():
        with pytest.raises(chainprobe.RunError, match="spawn"):
            model.lens(prompt="K")

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_installed_command_and_its_exit_codes():
    command = Path(sys.executable).with_name("chainprobe")
    assert chainprobe.__version__ in subprocess.run([command, "--version"], capture_output=True, text=True).stdout
    refused = subprocess.run([command, "reach", "--n", "0"], capture_output=True, text=True)
    assert refused.returncode == 2 and "--n" in refused.stderr


def test_a_batch_waits_for_the_work_that_an_interrupt_left(model, monkeypatch):
    monkeypatch.setattr(chainprobe._work, "PATIENCE", 0)
    faults = [KeyboardInterrupt()]

    def interrupted_once(stream):
        with pytest.raises(chainprobe.RunError, match="is running"):
            batch.prompt("T")
        if faults:
            raise faults.pop()
        return stream

    batch = model.batch()
    run = batch.prompt("K = bear")
    edited = batch.record(batch.branch(run, chainprobe.Edit.map("resid.1", -1, interrupted_once)), "resid.3")
    with pytest.raises(KeyboardInterrupt):
        model.run(batch)
    plain = batch.record(run, "resid.3")
    results = model.run(batch)
    assert results[edited] == pytest.approx(results[plain], abs=1e-5)
