"""A model on a file, and ways to watch or limit what the engine takes from the host."""

import ctypes

import safetensors.torch
import torch
from core_support import make_stack

from spillway.offload_core.backends import backend_for
from spillway.offload_core.base import system_ram
from spillway.offload_core.base.sizes import GIB
from spillway.offload_core.base.system_ram import headroom
from spillway.offload_core.files import file_map
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.files.file_reads import NativeRead, NativeReads
from spillway.offload_core.ram import share
from spillway.system.native_calls import PythonCall


class Driver:
    """Watches the backend's registrations, and refuses those that a test tells it to."""

    def __init__(self, monkeypatch, device):
        self.locked, self.refuses, self.peak_bytes = {}, lambda read_only: False, 0
        backend = backend_for(device)
        register, unregister = backend.register, backend.unregister

        def watched_register(address, nbytes, read_only):
            assert not any(start < address + nbytes and address < end for start, (end, _) in self.locked.copy().items())
            if self.refuses(read_only) or not register(address, nbytes, read_only):
                return False
            self.locked[address] = address + nbytes, read_only
            self.peak_bytes = max(self.peak_bytes, self.bytes_locked())
            return True

        def watched_unregister(address):
            unregister(address)
            self.locked.pop(address, None)

        monkeypatch.setattr(backend, "register", watched_register)
        monkeypatch.setattr(backend, "unregister", watched_unregister)

    def bytes_locked(self, in_file=None):
        return sum(
            end - start for start, (end, read_only) in self.locked.copy().items() if in_file in (None, read_only)
        )


class Container:
    """Control group files like the kernel's, with the limit on the group above the process's own."""

    def __init__(self, monkeypatch, folder, version=2, limit=4 * GIB, caches_in_margin=False):
        self.limit, self._version = limit, version
        self._group = folder / ("pod" if version == 2 else "memory/pod")
        (self._group / "worker").mkdir(parents=True)
        limit_file, unlimited = ("memory.max", "max") if version == 2 else ("memory.limit_in_bytes", 2**63 - 4096)
        (self._group / limit_file).write_text(f"{limit}\n")
        (self._group / "worker" / limit_file).write_text(f"{unlimited}\n")
        prefix = "" if version == 2 else "total_"
        (self._group / "memory.stat").write_text(f"anon 1\n{prefix}active_file 4096\n{prefix}inactive_file 8192\n")
        (folder / "membership").write_text(
            "0::/pod/worker\n" if version == 2 else "5:cpu:/\n4:memory:/pod/worker\n0::/\n"
        )
        self.leave_for_weights(limit // 2)
        monkeypatch.setattr(system_ram, "MEMBERSHIP", folder / "membership")
        monkeypatch.setattr(system_ram, "CONTROL_GROUPS", folder)
        if not caches_in_margin:  # Half of it would hold any test's model.
            monkeypatch.setattr(share, "_only_for_cache", lambda *_: 0)

    def leave_for_weights(self, nbytes):
        usage = self._group / ("memory.current" if self._version == 2 else "memory.usage_in_bytes")
        usage.with_suffix(".new").write_text(f"{self.limit - headroom(self.limit) - nbytes + 4096 + 8192}\n")
        usage.with_suffix(".new").replace(usage)


def watch_reads(monkeypatch):
    """Returns a list that gets (offset, bytes, cached) for every read of a model's file."""
    reads, read_at, native_read = [], file_map.read_at, NativeReads.__call__

    def watched(descriptor, offset, target, cached):
        reads.append((offset, len(target), cached))
        return read_at(descriptor, offset, target, cached)

    def watched_natively(own, reader, offset, address, nbytes, cached, keeping):
        reads.append((offset, nbytes, cached))
        return native_read(own, reader, offset, address, nbytes, cached, keeping)

    monkeypatch.setattr(file_map, "read_at", watched)
    monkeypatch.setattr(NativeReads, "__call__", watched_natively)
    return reads


def before_native_reads(monkeypatch, action):
    """The reader calls `action` first, and makes the read only if that returns True."""
    native_read = NativeReads.__call__

    def changed(*job):
        (call, count), results = native_read(*job), []
        function = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * (1 + len(call.arguments)))(call.function)
        step = PythonCall(lambda: action() and results.append(function(*call.arguments)))
        return NativeRead(step.call._replace(keeping=(step, call)), lambda _: sum(map(count, results)))

    monkeypatch.setattr(NativeReads, "__call__", changed)


def stack_on_file(path, device, **shape):
    model, twin, x = make_stack(device, **shape)
    safetensors.torch.save_file(model.state_dict(), path)
    model.load_state_dict(open_checkpoint(path).tensors, assign=True)
    model.gain = model.gain.clone()
    return model, twin, x


def settle(handle, model, twin, x, steps=5):
    """Run exact steps until all that may be locked is."""
    locker = handle._engine.host._locker
    with handle.run():
        for _ in range(steps):
            assert torch.equal(model(x), twin(x))
            locker.finish_locking()
            locker.finish_unlocking()
    return handle.report()
