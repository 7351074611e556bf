"""A program that ends while Spillway's threads are at work."""

import ctypes
import os
import subprocess
import sys

import pytest

from spillway.system.native_calls import Call, CallThread, address_of
from testbed.paths import copy_pack

PROGRAM = """
import atexit, sys, threading, time

def threads():
    return sorted({each.name.partition("_")[0] for each in threading.enumerate() if each.daemon})

@atexit.register  # The first to be registered runs last.
def last():
    CallThread("late")
    print("left:", *threads())

import torch
from spillway.offload_core import offload
from spillway.offload_core.ram import read_ahead
from spillway.system.native_calls import CallThread, PythonCall

def in_torch(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield torch.ones(64) + 1

model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(12)))
handle = offload(model, sys.argv[1], vram="6 MB")
with torch.no_grad():
    model(torch.ones(1, 512, device=sys.argv[1]))
read_ahead.start([lambda buffer: in_torch(3600)])
closed = CallThread("closed")
closed.submit([PythonCall(lambda: sys.stdout.write(f"finished: {bool(list(in_torch(0.5)))}\\n")).call])
closed.close()
sys.stdout.write(" ".join(["working:", *threads()]) + "\\n")
"""


STUCK = """
import threading
from spillway.system import threads

threads.SECONDS_TO_STOP = 0.1
threads.BackgroundThread("stuck", threading.Event().wait, lambda: print("asked to stop")).start()
"""


@pytest.fixture
def printed_by(tmp_path):
    copy_pack(tmp_path / "spillway")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "SPILLWAY_HOST_ROUTE": "staged"}

    def run(*program):
        command = [sys.executable, "-c", *program]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    return run


def test_a_thread_that_does_not_stop_lets_the_program_end(printed_by):
    assert printed_by(STUCK) == ["asked to stop"]


def test_no_thread_is_left_for_python_to_kill_inside_torch(device, printed_by):
    lines = {name: words for name, *words in map(str.split, printed_by(PROGRAM, device.type))}
    assert set(lines.pop("working:")) >= {"spillway-ahead", "spillway-pressure", "spillway-read"}
    assert lines == {"finished:": ["True"], "left:": []}


def test_calls_given_to_a_closed_reader_are_still_made():
    target, reader = ctypes.create_string_buffer(3), CallThread("closed")
    reader.close()
    calls = reader.submit([Call(address_of(ctypes.memset), (ctypes.addressof(target), ord("x"), 3))])
    assert calls.finished.is_open()
    assert target.raw == b"xxx"
