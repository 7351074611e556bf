import mmap

import pytest
import safetensors.torch
import torch
from core_support import make_stack, size_of

from spillway.offload_core import offload
from spillway.offload_core.backends import backend_for
from spillway.offload_core.checkpoint import open_checkpoint


class Driver:
    """Watches the backend's registrations, and refuses those that a test tells it to."""

    def __init__(self, monkeypatch, device):
        self.locked, self.refuses = {}, lambda read_only: False
        backend = backend_for(device)
        register, unregister = backend.register, backend.unregister

        def watched_register(address, nbytes, read_only):
            assert not any(start < address + nbytes and address < end for start, (end, _) in self.locked.copy().items())
            if self.refuses(read_only) or not register(address, nbytes, read_only):
                return False
            self.locked[address] = address + nbytes, read_only
            return True

        def watched_unregister(address):
            unregister(address)
            self.locked.pop(address, None)

        monkeypatch.setattr(backend, "register", watched_register)
        monkeypatch.setattr(backend, "unregister", watched_unregister)

    def bytes_locked(self, in_file):
        return sum(end - start for start, (end, read_only) in self.locked.copy().items() if read_only == in_file)


@pytest.fixture
def driver(monkeypatch, device):
    return Driver(monkeypatch, device)


@pytest.fixture
def mapped(tmp_path, device):
    model, twin, x = make_stack(device)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "stack.safetensors")
    model.load_state_dict(open_checkpoint(tmp_path / "stack.safetensors").tensors, assign=True)
    return model, twin, x


def run_until_settled(mapped, device, **settings):
    model, twin, x = mapped
    handle = offload(model, device, vram=size_of(twin) // 2, **settings)
    host = handle._engine.host
    with handle.run():
        for _ in range(5):
            assert torch.equal(model(x), twin(x))
            for locking in host._locking.values():
                locking.job.result()
    host._finish_closing()
    return handle


def test_direct_locks_the_files_own_pages_and_only_those_that_stream(mapped, driver, device):
    handle = run_until_settled(mapped, device)
    streamed = handle.report().streamed_bytes_per_step
    if not driver.bytes_locked(in_file=True) and device.type == "cuda":
        pytest.skip("this driver does not register read-only file maps")
    assert streamed <= driver.bytes_locked(in_file=True) <= streamed + 48 * mmap.PAGESIZE
    assert driver.bytes_locked(in_file=False) == 0
    handle.free_ram()
    assert driver.locked == {}
    assert torch.equal(mapped[0](mapped[2]), mapped[1](mapped[2]))


@pytest.mark.parametrize("reason", ["forced", "refused"])
def test_pinned_serves_where_direct_does_not(mapped, driver, device, monkeypatch, reason):
    if reason == "forced":
        monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "pinned")
    else:
        driver.refuses = lambda read_only: read_only
    handle = run_until_settled(mapped, device)
    assert driver.bytes_locked(in_file=True) == 0
    assert driver.bytes_locked(in_file=False) == handle.report().streamed_bytes_per_step
    handle.release()
    assert driver.locked == {}


def test_with_nothing_lockable_it_warns_and_still_runs(mapped, driver, device, caplog):
    driver.refuses = lambda read_only: True
    run_until_settled(mapped, device)
    assert sum("no more memory can be pinned" in message for message in caplog.messages) == 1


def test_ram_caps_what_is_locked(mapped, driver, device):
    ram = size_of(mapped[1]) // 4
    handle = run_until_settled(mapped, device, ram=ram)
    assert ram / 2 < handle.report().locked_ram_bytes <= ram
    assert driver.bytes_locked(in_file=True) + driver.bytes_locked(in_file=False) <= ram + 48 * mmap.PAGESIZE
    handle.rebudget(ram="1 KB")
    assert driver.locked == {}


def test_an_unknown_route_is_refused(monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "carrier pigeon")
    with pytest.raises(ValueError, match=r"SPILLWAY_HOST_ROUTE.*direct, pinned"):
        offload(torch.nn.Linear(8, 8), "cpu")
