"""`python -m spillway batch` in its own process, on a real ComfyUI."""

import copy
import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest
import safetensors.torch
from batch_support import MODEL, PICTURES, SEEDS, VAE, WORKFLOW, finish, pixels_by_seed, seeded_rows, stock
from comfy_support import DEVICE

from testbed.batches import manifest, printed
from testbed.jobs import node


def test_a_row_gives_the_servers_picture_and_carries_its_workflow(batches, running_server, models):
    made = pixels_by_seed(batches.in_process)
    assert len(set(made.values())) == len(SEEDS)
    assert batches.vaes_of_reference == {"OffloadedVAE"}
    stock(running_server.base_directory, models)
    with PIL.Image.open(batches.in_process / manifest(batches.in_process)[2]["files"][0]) as picture:
        carried = json.loads(picture.info["prompt"])
    assert (carried["6"]["inputs"]["seed"], carried["3"]["inputs"]["image"]) == (3, PICTURES[1])
    assert carried.keys() == WORKFLOW.keys()
    carried["9"]["inputs"]["images"] = carried.pop("8")["inputs"]["images"]
    assert running_server.run(carried).numpy().tobytes() == made[3]
    assert f"{len(SEEDS)}/{len(SEEDS)}" in printed(batches.in_process)


@pytest.mark.skipif(os.name == "nt", reason="a child process cannot be sent Ctrl+C alone")
def test_after_ctrl_c_and_a_deleted_file_a_rerun_does_only_what_is_missing(batches, tmp_path):
    out, rows = tmp_path / "out", seeded_rows({seed: f"row {seed}" for seed in SEEDS} | {4: "hold once"})
    # A shell's background job ignores Ctrl+C, and so would its child.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = batches.begin(rows, out)
    signal.signal(signal.SIGINT, inherited)
    batches.wait_for_note("hold once", process, out)
    process.send_signal(signal.SIGINT)
    finish(process, out, status=130)
    since_start_up = printed(out).partition(f"1/{len(SEEDS)}")[2]
    assert "spillway: interrupted" in since_start_up
    assert "Traceback" not in since_start_up
    first, second, third = (out / entry["files"][0] for entry in manifest(out))
    second.unlink()
    kept = [path.stat().st_mtime_ns for path in (first, third)]

    batches.run(rows.replace("hold once", "mended"), out)
    seen = batches.sightings()
    assert [each["note"] for each in seen] == ["row 2", "mended", "row 5", "row 6", "row 7", "row 8"]
    assert {(each["model"], each["device"]) for each in seen} == {(seen[0]["model"], DEVICE.type)}
    assert not any(each["scans_assets"] for each in seen)
    assert [path.stat().st_mtime_ns for path in (first, third)] == kept
    assert pixels_by_seed(out) == pixels_by_seed(batches.in_process)
    assert "6 done, 2 done before, 0 failed" in printed(out)


def test_a_row_records_the_models_and_the_picture_that_it_read(batches):
    for entry in manifest(batches.in_process):
        assert {Path(path).name for path in entry["sources"]} == {MODEL, VAE, entry["values"]["3.image"]}


def test_a_finished_batch_runs_nothing(batches, tmp_path):
    shutil.copytree(batches.in_process, tmp_path / "out")
    batches.run(seeded_rows(), tmp_path / "out")
    assert batches.sightings() == []
    assert manifest(tmp_path / "out") == manifest(batches.in_process)


@pytest.fixture(scope="module")
def untidy(batches, tmp_path_factory):
    """One run with bad rows, and then rows whose prefixes look like paths. Nodes 14 and 15 get theirs by wire."""
    top = tmp_path_factory.mktemp("untidy")
    out, outside = top / "deep" / "out", top / "outside.png"
    out.parent.mkdir()
    shutil.copy(batches.base / "input" / PICTURES[0], outside)
    (batches.base / "input" / "damaged.png").write_bytes(b"not a picture")
    failures = {
        "many": "'many' is not a whole number",
        "1;-3": "Node 6 (KSampler): Value -3 smaller than min",
        "1;;absent.png": "'absent.png' cannot be read",
        "1;;damaged.png": "'damaged.png' cannot be read",
        f"1;;{outside}": "not in ComfyUI's input folder",
        f"1;;{os.path.relpath(outside, batches.base / 'input')}": "not in ComfyUI's input folder",
        f"1;;{PICTURES[0]} [output]": "not in ComfyUI's input folder",
        "1;;;raise": "Node 8 (Probe): told to raise",
        "1;;;;;;;;spare": "'spare' is under no column",
    }
    prefixes = ["../../up", str(top / "absolute"), "..\\..\\up", "C:\\dam", "NUL", "堰" * 200, "%year%/a"]
    header = "6.seed;6.steps;3.image;8.note;9.filename_prefix;10.filename_prefix;11.value;Remarks"
    lines = ["\ufeffDams, take 2", header, "", *failures]
    lines += [f"2;;;;{prefix};{prefix};{prefix};good" for prefix in prefixes]
    workflow = WORKFLOW | {
        "10": node("SaveLatent", samples=["6", 0], filename_prefix="latents/dam"),
        "11": node("PrimitiveString", value="weir"),
        "12": node("EmptyImage", width=8, height=8, batch_size=2, color=0),
        "13": node("RebatchImages", images=["12", 0], batch_size=1),
        "14": node("SaveImage", images=["13", 0], filename_prefix=["11", 0]),
        "15": node("SaveLatent", samples=["6", 0], filename_prefix=["11", 0]),
    }
    batches.run("\r\n".join(lines), out, workflow=workflow, status=1)
    entries = sorted(manifest(out), key=lambda entry: entry["row"])
    saved = [[out / name for name in entry["files"]] for entry in entries[len(failures) :]]
    assert len(saved) == len(prefixes)
    return SimpleNamespace(top=top, out=out, outside=outside, failures=failures, entries=entries, saved=saved)


def test_bad_rows_are_reported_and_no_text_leaves_the_folder(batches, untidy):
    for number, (entry, cause) in enumerate(zip(untidy.entries, untidy.failures.values(), strict=False), 4):
        assert (entry["row"], entry["files"]) == (number, [])
        assert cause in entry["error"]
        assert f"Row {number} failed. {entry['error']}" in printed(untidy.out)
    assert printed(untidy.out).count("Skipped as titles or notes: the column 'Remarks', row 1.") == 1
    assert safetensors.torch.load_file(untidy.saved[-1][-1])["latent_tensor"].shape == (1, 16, 4, 4)
    assert pixels_by_seed(untidy.out) == {2: pixels_by_seed(batches.in_process)[2]}
    written = {path for top in (untidy.top, batches.base / "output") for path in top.rglob("*.*")}
    assert {path for path in written if path.suffix in (".png", ".latent")} == {untidy.outside}.union(*untidy.saved)


def test_fault_e2_a_wired_prefix_names_files_as_a_typed_one_does_and_a_list_is_saved_whole(untidy):
    for paths in untidy.saved:
        assert [path.suffix for path in paths] == [".png"] * 3 + [".latent"] * 2
        assert len({path.stem.rpartition("_")[0] for path in paths}) == 1
    assert "_%year%_a_" in untidy.saved[-1][1].name


@pytest.mark.thorough
def test_a_fault_that_no_row_can_mend_stops_the_batch_at_once(batches, tmp_path):
    workflow = copy.deepcopy(WORKFLOW)
    workflow["2"]["inputs"]["vae_name"] = "absent.safetensors"
    batches.run(seeded_rows(), tmp_path / "out", workflow=workflow, status=2)
    assert printed(tmp_path / "out").count("spillway: No row can run. Node 2 (VAELoader)") == 1
    assert manifest(tmp_path / "out") == []
