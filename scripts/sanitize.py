"""Runs the kernels' tests under each tool of compute-sanitizer, which comes with the CUDA toolkit."""

import itertools
import os
import shutil
import subprocess
import sys
import time

from testbed.paths import CHECKOUT

TOOLS = ("memcheck", "racecheck", "synccheck")
# cuda-bindings asks the driver for functions that it may not have, and each such answer would count as an error.
OPTIONS = ["--error-exitcode", "1", "--report-api-errors", "no"]
KERNELS = (
    "decode",
    "fused",
    "sum_shares",
    "survey",
    "encode",
    "add_low_rank",
    "decode_blocks",
    "add_in_float32",
    "quantize_rows",
    "scale_sums",
    "few_rows",
    "int8_product",
)
OUR_KERNELS = [word for name in KERNELS for word in ("--kernel-name", f"kne={name}")]
# Without ComfyUI, whose allocator hooks the driver as the sanitizer does.
TESTS = """
import pytest, sys
sys.path.insert(0, "../scripts")
from testbed.in_process import import_checkout
import_checkout()
sys.exit(pytest.main(["-q", "--noconftest", "kernels", "-k", sys.argv[1]]))
"""
# Each has a process of its own, since compiling takes most of the time.
GROUPS = (
    "every_block and packed_as0",
    "every_block and packed_as1",
    "decode_kernel or kernels_equal or low_rank",
    "gguf_kernel or float32_sum",
    "operand_kernel or sums_kernel or few_rows or product_kernel",
)


def main() -> None:
    if shutil.which("compute-sanitizer") is None:
        sys.exit("compute-sanitizer is not on the PATH.")
    # In torch's pool, a read past a tensor's end would land in memory that is allocated.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    runs = {}
    for tool, group in itertools.product(TOOLS, GROUPS):
        command = ["compute-sanitizer", "--tool", tool, *OPTIONS, *OUR_KERNELS, sys.executable, "-c", TESTS, group]
        runs[f"{tool} of {group}"] = subprocess.Popen(command, cwd=CHECKOUT / "tests", env=environment)
        time.sleep(1)  # Starting together is the suspected cause of one ending before its first test.
    if failed := [f"{name} (status {run.returncode})" for name, run in runs.items() if run.wait()]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
