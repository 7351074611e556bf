"""The `batch` command."""

import argparse
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from ..system.files import reachable
from .backlog import Backlog
from .folder import MANIFEST, OutputFolder, output_folder
from .in_process import run_in_process
from .ray_cluster import LOCAL, connected
from .rows import read_rows
from .stages import Setup
from .work import BatchError, Row
from .workflow import Workflow, read_workflow

ROWS_FAILED, STOPPED, INTERRUPTED = 1, 2, 130


def run(parser: argparse.ArgumentParser, options: argparse.Namespace, comfyui_flags: Sequence[str]) -> int:
    if options.profile and options.ray is None:
        parser.error("--profile needs --ray. Without Ray, put `nsys profile` before the command.")
    options.flags = comfyui_flags
    try:
        _require_tools(options)
        return _run(options)
    except (BatchError, OSError) as error:
        _say(f"spillway: {error}")
        return STOPPED
    except KeyboardInterrupt:
        _say("spillway: interrupted. The same command does the rows that are left.")
        return INTERRUPTED


def add_parser(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> argparse.ArgumentParser:
    batch = commands.add_parser(
        "batch",
        help="run a workflow once for each row of a file",
        description="Runs a workflow once for each row of a file. A second run does only what is missing.",
        epilog="Anything after -- goes to ComfyUI, as in: -- --base-directory D:\\ComfyUI",
        allow_abbrev=False,
    )
    batch.add_argument("workflow", type=typed_path, metavar="WORKFLOW_API.json", help="from File > Export (API)")
    batch.add_argument(
        "--rows", type=typed_path, required=True, metavar="FILE", help="CSV or JSON Lines; columns like 6.text"
    )
    batch.add_argument(
        "--out", type=typed_path, required=True, metavar="DIR", help="for the outputs and their manifest"
    )
    batch.add_argument(
        "--comfyui", type=typed_path, required=True, metavar="PATH", help="the folder with ComfyUI's main.py"
    )
    batch.add_argument("--ray", nargs="?", const=LOCAL, metavar="ADDRESS", help="run on Ray, here or on that cluster")
    batch.add_argument("--profile", action="store_true", help="run Ray's workers under Nsight Systems")
    return batch


def typed_path(text: str) -> Path:
    if not text.strip():  # An unset variable in a script would otherwise mean the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return reachable(Path(text).expanduser())


def _require_tools(options: argparse.Namespace) -> None:
    # On a cluster only the workers need ComfyUI and Nsight.
    if options.ray in (None, LOCAL):
        if not ((options.comfyui / "main.py").is_file() and (options.comfyui / "comfy").is_dir()):
            raise BatchError(f"{options.comfyui} is not ComfyUI's folder, which has main.py and comfy.")
        if options.profile and not (sys.platform == "linux" and shutil.which("nsys")):
            raise BatchError("--profile needs Linux, with Nsight Systems' nsys on the PATH.")
    if options.ray is not None and not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise BatchError('--ray needs Ray Data. In Spillway\'s folder, run: python -m pip install ".[ray]"')


def _run(options: argparse.Namespace) -> int:
    workflow = read_workflow(options.workflow)
    with tempfile.TemporaryFile() as spool:
        # Before the folder is made, so that a refused file leaves none behind.
        backlog = Backlog(workflow, read_rows(options.rows, workflow, _say), spool)
        if not backlog.count:
            raise BatchError(f"{options.rows} has no rows.")
        with output_folder(options.out) as folder:
            return _run_backlog(options, workflow, backlog, folder)


def _run_backlog(options: argparse.Namespace, workflow: Workflow, backlog: Backlog, folder: OutputFolder) -> int:
    pending, columns, changed = 0, set[str](), list[str]()
    for row in backlog.without(folder.done):
        pending += 1
        columns.update(row.values)
        if row.key in folder.outdated:
            changed.append(folder.outdated[row.key])
    if changed:
        _say(f"{len(changed)} to do again, since a file that they read has changed, such as {changed[0]}")
    setup = Setup(workflow, frozenset(columns), options.comfyui.absolute(), options.flags)
    with tqdm(total=backlog.count, initial=backlog.count - pending, unit="row") as bar:
        tally = _Tally(folder, bar)
        unreadable = sum(tally.record_if_failed(row) for row in backlog.without(folder.done))
        if unreadable < pending:
            _run_rows(options, setup, (row for row in backlog.without(folder.done) if row.error is None), tally)
    _say(
        f"{pending - tally.failed} done, {backlog.count - pending} done before, {tally.failed} failed. "
        f"See {options.out / MANIFEST}"
    )
    return ROWS_FAILED if tally.failed else 0


class _Tally:
    def __init__(self, folder: OutputFolder, bar: "tqdm[NoReturn]") -> None:
        self.failed = 0
        self._folder = folder
        self._bar = bar

    def record(self, row: Row) -> None:
        if row.stops_batch:
            raise BatchError(f"No row can run. {row.error}")
        self._folder.record(row)
        if row.error is not None:
            self.failed += 1
            _say(f"Row {row.number} failed. {row.error}")
        self._bar.update()

    def record_if_failed(self, row: Row) -> bool:
        if row.error is not None:
            self.record(row)
        return row.error is not None


def _run_rows(options: argparse.Namespace, setup: Setup, rows: Iterable[Row], tally: _Tally) -> None:
    if options.ray is None:
        run_in_process(setup, rows, tally.record)
        return
    with connected(options.ray) as logs:
        from .on_ray import run_on_ray

        if options.profile:
            _say(
                f"Nsight writes a report shortly after each worker ends, to {logs / 'nsight'} on the worker's machine."
            )
        run_on_ray(setup, rows, tally.record, options.profile)


def _say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)
