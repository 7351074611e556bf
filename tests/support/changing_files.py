"""A program that changes files under their readers. Each case prints how it ended; one that kills it prints nothing."""

# ruff: noqa: T201

import copy
import faulthandler
import functools
import mmap
import os
import signal
import sys
from pathlib import Path

import safetensors.torch
import torch
from core_support import make_stack, size_of
from ram_support import settle, stack_on_file

from spillway.offload_core import CheckpointError, Scope, look_up_on_cpu, offload
from spillway.offload_core.encodings.lossless import LosslessPacking
from spillway.offload_core.encodings.marlin import MarlinEncoding
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.files.file_map import FileMap, locate
from spillway.offload_core.weights.source import Source

PATH = Path("model.safetensors")
ROUTES = ["direct", "pinned", "staged", "no ring"]


def cut_short():
    os.truncate(PATH, 100)


def overwritten():
    before = PATH.stat()
    with PATH.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(before.st_size // 2))
    os.utime(PATH, ns=(before.st_atime_ns, before.st_mtime_ns))


def after_the_next_check(change):
    """The worst moment: just after a reader has made sure of the file."""
    check = FileMap.require_unchanged

    def check_and_change(file_map):
        FileMap.require_unchanged = check
        check(file_map)
        change()

    FileMap.require_unchanged = check_and_change


def in_a_step(route, is_first, device, change):
    os.environ["SPILLWAY_HOST_ROUTE"] = "staged" if route == "no ring" else route
    model, twin, x = stack_on_file(PATH, device, depth=4)
    with offload(model, device, vram=size_of(twin) // 2, ram="100 KB" if route == "no ring" else "auto") as handle:
        if not is_first:
            settle(handle, model, twin, x, steps=3)
        model.blocks[1].register_forward_pre_hook(lambda *_: change())
        model(x)


def in_a_private_read(device, change):
    weight = stack_on_file(PATH, device, depth=1)[0].blocks[0].up.weight
    after_the_next_check(change)
    Source("weight", [weight]).copy_to(torch.empty(weight.nbytes, dtype=torch.uint8, device=device))


def in_a_lookup(device, change):
    table = torch.nn.Embedding(4096, 64)
    safetensors.torch.save_file(table.state_dict(), PATH)
    table.load_state_dict(open_checkpoint(PATH).tensors, assign=True)
    look_up_on_cpu(table)
    with offload(table, device):
        after_the_next_check(change)
        torch.nn.functional.embedding(torch.tensor([4095], device=device), table.weight)


def in_encoding(weights, kind, device, change):
    model, encode = stack_on_file(PATH, device, depth=1)[0], kind.encode
    kind.encode = lambda *job: change() or encode(*job)
    try:
        offload(model, device, weights=weights)
    finally:
        kind.encode = encode
        assert not list(Path(os.environ["SPILLWAY_CACHE_DIR"]).glob("weights/*.safetensors"))


def in_hashing(device, change):
    offload(stack_on_file(PATH, device, depth=1)[0], device, weights="lossless", scope=Scope(check=change))


def in_other_code_that_keeps_the_gil(device, change):
    """Only torch's second thread meets the end of the file."""
    torch.set_num_threads(2)
    safetensors.torch.save_file({"values": torch.ones(1 << 20)}, PATH)
    values = open_checkpoint(PATH).tensors["values"]
    os.truncate(PATH, 3 << 20) if change is cut_short else change()
    copy.deepcopy(values)
    locate(values).file_map.require_unchanged()


CASES = {
    **{f"the first step, {route}": functools.partial(in_a_step, route, True) for route in ROUTES},
    **{f"a later step, {route}": functools.partial(in_a_step, route, False) for route in ROUTES},
    "a private read": in_a_private_read,
    "a lookup": in_a_lookup,
    "packing": functools.partial(in_encoding, "lossless", LosslessPacking),
    "quantizing": functools.partial(in_encoding, "int8", MarlinEncoding),
    "hashing": in_hashing,
    "other code": in_other_code_that_keeps_the_gil,
}
CHANGES = [cut_short, overwritten]


def foreign_fault(how):
    """Returns the signal that ended a child, and whether faulthandler spoke."""
    if not (child := os.fork()):
        report = Path("report").open("w")  # noqa: SIM115
        if how == "faulthandler before":
            faulthandler.enable(report)
        kept = [open_checkpoint("sound.safetensors")]
        if how == "faulthandler between":
            faulthandler.enable(report)
            kept.append(open_checkpoint("sound.safetensors"))
        open_checkpoint("sound.safetensors")  # The foreign map is likely to get the addresses of this one.
        with PATH.open("w+b") as file:
            file.truncate(Path("sound.safetensors").stat().st_size)
            foreign = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
        os.kill(os.getpid(), signal.SIGBUS) if how == "sent" else foreign[-1]
        os._exit(0)
    return os.WTERMSIG(os.waitpid(child, 0)[1]), "Bus error" in Path("report").read_text()


def main(device):
    safetensors.torch.save_file({"values": torch.ones(4096)}, "sound.safetensors")
    for how in ("alone", "sent", "faulthandler before", "faulthandler between"):
        print(f"foreign, {how}:", *foreign_fault(how), flush=True)
    device = torch.empty(0, device=device).device
    for name, case in CASES.items():
        for change in CHANGES:
            PATH.unlink(missing_ok=True)
            try:
                case(device, change)
            except CheckpointError as error:
                print(f"{name}, {change.__name__}: {error}", flush=True)
    model, twin, x = make_stack(device, depth=2)
    with offload(model, device, vram=size_of(twin)):
        print("afterwards:", torch.equal(model(x), twin(x)))


if __name__ == "__main__":
    main(sys.argv[1])
