"""The doctor's report, on a sound machine and on broken ones."""

import getpass
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from core_support import CancelledError, cancelling_at

from spillway.commands import main
from spillway.offload_core.backends import backend_for
from spillway.offload_core.base.sizes import MIB
from spillway.offload_core.doctor import speeds
from spillway.offload_core.doctor.anonymous import without_names
from spillway.offload_core.doctor.examination import diagnose
from spillway.offload_core.encodings.kernel_checks import KERNEL_CHECKS
from testbed.paths import copy_pack


@pytest.fixture(autouse=True)
def small_transfers(monkeypatch):
    monkeypatch.setattr(speeds, "DISK_BYTES", 8 * MIB)
    monkeypatch.setattr(speeds, "_LINK_BYTES", MIB)


def texts(diagnosis):
    return {finding.subject: finding.text for finding in diagnosis.findings}


def failed(diagnosis):
    return [finding.subject for finding in diagnosis.findings if finding.has_failed]


def test_a_sound_machine_takes_every_route_and_keeps_nothing(device, driver, spill_folder):
    seed, diagnosis = torch.get_rng_state(), diagnose(device)
    assert diagnosis.is_healthy, str(diagnosis)
    found = texts(diagnosis)
    assert all(found[f"Route {route}"].endswith("streamed a step") for route in ("direct", "pinned", "staged"))
    assert "GB/s from locked RAM" in found["Link"]
    assert "GB/s over 8.0 MB" in found["Disk of the cache"]
    assert [*found.values()].count("equal to torch") == len(KERNEL_CHECKS) * (device.type == "cuda")
    assert found["Packages"].startswith("Spillway 0.")
    assert driver.bytes_locked() == backend_for(device).paged.nbytes == 0
    assert [path.name for path in spill_folder.parent.iterdir()] in ([], ["kernels"])
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_refused_route_is_told_and_is_no_failure(device, driver):
    driver.refuses = lambda read_only: read_only
    diagnosis = diagnose(device)
    assert diagnosis.is_healthy
    assert texts(diagnosis)["Route direct"].endswith("but by pinned")


def test_it_locks_nothing_if_that_is_forbidden(device, driver):
    found = texts(diagnose(device, may_lock=False))
    assert driver.peak_bytes == 0
    assert "unlocked" in found["Link"] and found["Route pinned"].endswith("but by staged")


def test_a_link_that_loses_bytes_fails_it_and_every_route(device, monkeypatch):
    copy = backend_for(device).copy

    def lossy(target, pieces, *others, **options):
        return copy(target, [piece._replace(data=piece.data[:4096]) for piece in pieces], *others, **options)

    monkeypatch.setattr(backend_for(device), "copy", lossy)
    diagnosis = diagnose(device)
    assert failed(diagnosis) == ["Link", "Route direct", "Route pinned", "Route staged"]
    assert str(diagnosis).endswith("Failed: Link; Route direct; Route pinned; Route staged.")


def test_a_failure_names_no_path_and_no_user(tmp_path, monkeypatch):
    (tmp_path / "Ada Lovelace").touch()
    monkeypatch.setenv("SPILLWAY_CACHE_DIR", str(tmp_path / "Ada Lovelace" / "cache"))
    diagnosis = diagnose("cpu", model_file=tmp_path / "Ada Lovelace's model")
    assert failed(diagnosis) == ["Disk of the model", "Route direct", "Route pinned", "Route staged"]
    assert not any(word in str(diagnosis) for word in ("Ada", "Lovelace", tmp_path.name))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("denied: 'C:\\\\Users\\\\Ada L\\\\x' (5)", "denied: <path> (5)"),
        ('no "/home/o\'neil/a b" here', "no <path> here"),
        ("'/home/o'neil/a b' is full", "<path> is full"),
        ("cannot load D:/My Models/a.dll\nerror 126", "cannot load <path>\nerror 126"),
        ("(\\\\nas\\share\\Ada L)", "(<path>"),
        ("ADA_pc is not adapted, at 3 GB/s and 1 / 2", "<name>_pc is not adapted, at 3 GB/s and 1 / 2"),
        (f"{Path('/known/place')} is full", "<known> is full"),
    ],
)
def test_paths_and_names_are_taken_out(monkeypatch, text, expected):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    assert without_names(text, {Path("/known/place"): "known"}) == expected


def test_a_cancel_leaves_nothing(driver, device):
    with pytest.raises(CancelledError):
        diagnose(device, scope=cancelling_at(12))
    assert driver.peak_bytes > driver.bytes_locked() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--model", "absent"], "no file at absent"), (["--device", "gpu"], "--device: "), (["--", "--cpu"], "after --")],
)
def test_the_command_refuses_bad_options(capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *options])
    assert message in capsys.readouterr().err


@pytest.mark.thorough
def test_the_command_needs_no_comfyui_and_under_a_minute(tmp_path):
    copy_pack(tmp_path / "spillway")
    command = [sys.executable, "-m", "spillway", "doctor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Nothing failed."), done.stdout + done.stderr
