"""The command line. A batch must not import torch before ComfyUI does, so only the doctor imports the core."""

import argparse
import sys
from collections.abc import Sequence

from .batch import command as batch


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m spillway")
    commands = parser.add_subparsers(dest="command", required=True)
    batch_parser, doctor_parser = batch.add_parser(commands), _add_doctor(commands)
    own = list(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    options, for_comfyui = parser.parse_args(own), list(arguments[len(own) + 1 :])
    if options.command == "batch":
        return batch.run(batch_parser, options, for_comfyui)
    if for_comfyui:
        doctor_parser.error("the doctor starts no ComfyUI, so it takes nothing after --")
    return _run_doctor(doctor_parser, options)


def _add_doctor(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> argparse.ArgumentParser:
    doctor = commands.add_parser(
        "doctor",
        help="check that Spillway works on this machine",
        description="Checks each host route and kernel, the link and a disk, and prints a report for a bug report.",
        allow_abbrev=False,
    )
    doctor.add_argument("--device", help="such as cuda:1 or cpu (default: the GPU, if there is one)")
    doctor.add_argument("--model", type=batch.typed_path, metavar="FILE", help="time the disk that this file is on")
    doctor.add_argument("--disable-pinned-memory", action="store_true", help="lock no RAM, as with ComfyUI's flag")
    return doctor


def _run_doctor(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    if options.model and not options.model.is_file():
        parser.error(f"--model: there is no file at {options.model}")
    from .offload_core.facade import diagnose, resolve_device

    try:
        device = resolve_device(options.device)
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built for the device.
        parser.error(f"--device: {str(error).splitlines()[0]}")
    try:
        diagnosis = diagnose(device, options.model, may_lock=not options.disable_pinned_memory)
    except KeyboardInterrupt:
        return batch.INTERRUPTED
    # Windows words its errors in the user's language, which a pipe's encoding may lack.
    sys.stdout.write(f"{diagnosis}\n".encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    return 0 if diagnosis.is_healthy else 1
