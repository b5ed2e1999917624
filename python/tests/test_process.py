"""Threads, signals and forks."""

import _thread
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_models
import pytest
import torch
from torch.testing import assert_close

from gannet import _dropout
from gannet.onnx import InferenceSession

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks and reads /proc, which takes Linux")
# Only a test that is about to fail waits this long.
PATIENCE = 60
ONES = np.ones((400, 400), np.float32)


@pytest.fixture(autouse=True)
def two_threads():
    earlier = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(earlier)


@pytest.fixture(scope="module")
def layer():
    torch.compiler.reset()
    eager = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.LayerNorm(256)).requires_grad_(False)
    compiled, x = torch.compile(eager, backend="gannet"), torch.randn(512, 256)
    result = compiled(x)
    assert_close(result, eager(x), rtol=1e-4, atol=1e-4)
    return compiled, x, result


def multiply(session, rounds):
    return session.run(None, {"x": ONES, "rounds": np.array(rounds)})[0]


def thread_count():
    """Names would not do: a thread gives itself one only once it has had a core."""
    return len(os.listdir("/proc/self/task"))


def in_a_child(function):
    """What `function` gives in a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    try:
        assert receiver.poll(PATIENCE), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def test_the_same_bits_on_any_number_of_threads(layer):
    compiled, x, expected = layer
    for threads in (1, 3, 8):
        torch.set_num_threads(threads)
        assert torch.equal(compiled(x), expected)


@on_linux
def test_plans_work_on_pytorchs_threads(layer):
    def ticks_of_others():
        others = (path for path in Path("/proc/self/task").iterdir() if int(path.name) != threading.get_native_id())
        return sum(int((path / "stat").read_text().rpartition(")")[2].split()[11]) for path in others)

    def own_workers():
        return sum(path.read_text().startswith("gannet-") for path in Path("/proc/self/task").glob("*/comm"))

    compiled, x, _ = layer
    workers = own_workers()
    torch.set_num_threads(workers + 2)
    compiled(x)
    ticks, deadline = ticks_of_others(), time.monotonic() + PATIENCE
    while ticks_of_others() < ticks + 20:
        assert time.monotonic() < deadline, "no other thread helps"
        compiled(x)
    assert own_workers() == workers, "gannet has started a thread"


def test_threads_share_a_compiled_model(layer):
    compiled, x, expected = layer
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(lambda _: compiled(x), range(60)))


def test_gannet_draws_the_masks_of_a_lone_thread():
    if not _dropout._draws_as_pytorch_does():
        pytest.skip("this PyTorch draws masks with MKL")
    with mock.patch.object(_dropout, "_drawn", wraps=_dropout._drawn) as drawn:
        torch.compile(torch.nn.Dropout(), backend="gannet")(torch.ones(4))
    assert drawn.call_count == 1, threading.enumerate()


def test_pytorch_draws_the_masks_beside_a_thread_that_threading_does_not_know():
    started, finished = threading.Event(), threading.Event()
    running = _thread._count()
    _thread.start_new_thread(lambda: (started.set(), finished.wait()), ())
    started.wait()
    with mock.patch.object(_dropout, "_drawn", wraps=_dropout._drawn) as drawn:
        _dropout.draw_mask(torch.empty(4, dtype=torch.bool), 0.5)
    finished.set()
    while _thread._count() > running:
        time.sleep(0.001)
    assert drawn.call_count == 0


def test_pytorch_draws_all_masks_once_a_native_thread_has_drawn():
    def interrupted(state, shape, probability):
        torch.rand(1)
        return torch.ones(shape, dtype=torch.bool), state

    like = torch.empty(100, dtype=torch.bool)
    torch.manual_seed(0)
    torch.rand(1)
    expected = [torch.bernoulli(like, 0.5) for _ in range(2)]
    torch.manual_seed(0)
    with mock.patch.multiple(_dropout, _native_thread_draws=threading.Event(), _drawn=interrupted):
        assert all(torch.equal(_dropout.draw_mask(like, 0.5), mask) for mask in expected)


def test_dropout_does_not_undo_the_draws_of_another_thread():
    dropout, x = torch.compile(torch.nn.Dropout(), backend="gannet"), torch.ones(4)
    dropout(x)
    rounds = 5000

    def drop():
        for _ in range(rounds):
            dropout(x)

    def draw():
        for _ in range(rounds):
            torch.rand(100)

    torch.manual_seed(0)
    drop(), draw()
    expected = torch.get_rng_state()

    torch.manual_seed(0)
    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(draw)
        drop()
        drawing.result()
    assert torch.equal(torch.get_rng_state(), expected)


def test_a_session_takes_tensors(layer):
    session = InferenceSession(onnx_models.identity("float32", 2))
    x = torch.randn(3, 4).T
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x.numpy())


def assert_interrupted(long_call):
    """The signal comes from a thread that needs the GIL, and only once the call has had time to begin."""
    # A job that a shell starts in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt) as raised:
        long_call()
    assert time.monotonic() - start < PATIENCE, "the call has run to its end"
    return raised.traceback[-1].name


def test_ctrl_c_stops_a_session():
    session = InferenceSession(onnx_models.loop())
    assert assert_interrupted(lambda: multiply(session, 200_000)) == "run"
    np.testing.assert_array_equal(multiply(session, 2), ONES)


def test_ctrl_c_stops_a_plan():
    def power(x):
        for _ in range(400):
            x = x @ x
        return x

    compiled = torch.compile(power, backend="gannet", dynamic=True)
    assert_close(compiled(torch.eye(2)), torch.eye(2))
    # Whole, this would be 55 TFLOP.
    large = torch.eye(4096)
    assert assert_interrupted(lambda: compiled(large)) == "run_plan"
    assert_close(compiled(torch.eye(3)), torch.eye(3))


@on_linux
def test_a_child_follows_the_thread_count_with_workers_of_its_own():
    session = InferenceSession(onnx_models.loop())
    multiply(session, 2)

    def workers_with(threads):
        torch.set_num_threads(threads)
        before = thread_count()
        assert (multiply(session, 2) == 1).all()
        return thread_count() - before

    assert in_a_child(lambda: [workers_with(threads) for threads in (1, 3)]) == [0, 2]


@on_linux
def test_loader_workers_do_not_hang_while_the_parent_is_busy(layer):
    compiled, x, expected = layer
    session, is_done = InferenceSession(onnx_models.layer(ONES)), threading.Event()

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, _):
            return compiled(x), session.run(["y"], {"x": ONES})[0]

    def keep_busy():
        while not is_done.is_set():
            session.run(None, {"x": ONES[:20]})

    # Dynamo traces again for a worker's thread count, which it had better do here.
    torch.set_num_threads(1), compiled(x), torch.set_num_threads(2)
    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(5):
            for result, product in torch.utils.data.DataLoader(Samples(), None, num_workers=2, timeout=PATIENCE):
                assert torch.equal(result, expected) and (product == 400).all()
    finally:
        is_done.set()
        busy.join()


@on_linux
def test_a_training_loop_keeps_no_memory():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout(), torch.nn.GELU())
    compiled, readings = torch.compile(model, backend="gannet"), []
    for _ in range(200):
        model.zero_grad()
        compiled(torch.ones(512, 512)).sum().backward()
        readings.append(resident_mib())
    # A step makes over 3 MiB of tensors.
    assert readings[-1] - readings[20] < 40
