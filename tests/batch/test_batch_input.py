"""What a batch reads and writes, as users save it. None of it starts ComfyUI."""

import csv
import io
import json
import os
import re
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.batch import backlog
from spillway.batch.backlog import Backlog
from spillway.batch.folder import output_folder
from spillway.batch.rows import read_rows
from spillway.batch.sources import fingerprints
from spillway.batch.values import typed
from spillway.batch.work import BatchError, Output, Row, RowError
from spillway.batch.workflow import Workflow, read_workflow
from spillway.commands import main
from testbed.batches import manifest
from testbed.jobs import node
from testbed.paths import CHECKOUT, comfyui_path

NODES = {"3": node("KSampler", seed=0, cfg=1, positive=["6", 0]), "6": node("CLIPTextEncode", text="")}
WORKFLOW = Workflow(NODES)
CLEAN = [{"6.text": "a dam, at dusk", "3.seed": "1"}, {"6.text": "堰; سد", "3.seed": "2"}]
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).map(str.strip).filter(bool)


@pytest.fixture(scope="module")
def rows_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")

    def read(content, name="rows.csv", say=pytest.fail):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(folder / name, WORKFLOW, say))

    return read


@pytest.mark.parametrize(
    "saved",
    [
        '6.text,3.seed\n"a dam, at dusk",1\n堰; سد,2',
        '\ufeff6.text;3.seed\r\na dam, at dusk;1\r\n"堰; سد";2\r\n',
        'sep=;\r\n6.text;3.seed\r\na dam, at dusk;1\r\n"堰; سد";2\r\n',
        "6.text\t3.seed\ra dam, at dusk\t1\r堰; سد\t2\r",
        '\n \n6.Text , 3.seed,,\n\n"a dam, at dusk", 1,,\n,,,\n堰; سد,2\n\n',
        '6.text,3.seed\n"a dam, at dusk",1\n6.text,3.seed\n堰; سد,2\n',
        '\ufeff6.text,3.seed\n"a dam, at dusk",1\n\ufeff3.seed,6.text\n2,堰; سد\n',
        ',6.text,3.seed\n0,"a dam, at dusk",1\n1,堰; سد,2\n',
    ],
)
def test_rows_as_spreadsheets_save_them(rows_in, saved):
    assert [(row.values, row.error) for row in rows_in(saved)] == [(values, None) for values in CLEAN]


@pytest.mark.parametrize(
    ("saved", "numbers", "skipped"),
    [
        ('Dams, v1.2\n\n6.text;3.seed\na dam, at dusk;1\n"堰; سد";2', [4, 5], "row 1"),
        ('"Dams" of 1.12.\n"two\nlines",\n,\n6.text,3.seed\n"a dam, at dusk",1\n堰; سد,2', [5, 6], "row 1, row 2"),
        ('Prompt,Seed\n6.text,3.seed\n"a dam, at dusk",1\n堰; سد,2', [3, 4], "row 1"),
        ('```csv\n6.text,3.seed\n"a dam, at dusk",1\n堰; سد,2\n```', [3, 4], "row 1, row 5"),
        (
            'Who, why;6.text;No.;3.seed\nme;a dam, at dusk;;1\nlater:;;;\n;"堰; سد";7;2',
            [2, 4],
            "the column 'Who, why', the column 'No.', row 3",
        ),
        (
            "\n".join(map(json.dumps, [{"title": "Dams"}, CLEAN[0] | {"tags": ["a"]}, CLEAN[1]])),
            [2, 3],
            "the column 'title', row 1, the column 'tags'",
        ),
    ],
)
def test_fault_e3_titles_and_notes_are_skipped_and_one_line_says_so(rows_in, saved, numbers, skipped):
    said = []
    assert rows_in(saved, say=said.append) == list(map(Row, numbers, CLEAN))
    assert said == [f"Skipped as titles or notes: {skipped}."]


@pytest.mark.parametrize(
    "name", ["6.txet", "66.text", "6. txet", "6text", "6_txet", "Text", "Encode.text", "6.text (prompt)", "7:6.txt"]
)
def test_fault_e3_a_mistyped_column_is_not_taken_for_notes(rows_in, name):
    for saved in (f"Dams\n3.seed,notes,{name}\n1,a,b", f"{name}\nb", json.dumps({"3.seed": 1, name: "b"})):
        with pytest.raises(BatchError, match=re.escape(f"{name!r} names no input")):
            rows_in(saved)


def test_a_lone_column_keeps_its_commas_and_rows_are_numbered_as_a_spreadsheet_shows(rows_in):
    rows = rows_in('6.text\na dam, at dusk\n\n"two\r\nlines"\nlast')
    assert [(row.number, row.values["6.text"]) for row in rows] == [
        (2, "a dam, at dusk"),
        (4, "two\nlines"),
        (5, "last"),
    ]


@given(st.lists(st.tuples(TEXTS, st.integers()), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_comes_back_from_either_format(rows_in, cells, delimiter):
    expected, saved = [{"6.text": text, "3.seed": str(seed)} for text, seed in cells], io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows([("6.text", "3.seed"), *cells])
    assert [row.values for row in rows_in(saved.getvalue())] == expected
    lines = "\n".join(json.dumps(values, ensure_ascii=False) for values in expected)
    assert [row.values for row in rows_in(lines, "rows.jsonl")] == expected


@given(st.text('6.text,;"\r\n {}:[]\0é', max_size=40), st.sampled_from(["rows.csv", "rows.jsonl"]))
def test_any_file_is_read_or_refused_by_name(rows_in, content, name):
    try:
        rows = rows_in(("6.text\n" if name == "rows.csv" else "{}\n") + content, name, print)
    except BatchError as error:
        assert name in str(error)
    else:
        assert all(row.values.keys() <= {"6.text"} for row in rows)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("6.txt\na", "rows.csv", r"'6.txt' names no input.*6\.text"),
        ("seed\n1", "rows.csv", r"'seed' names no input.*3\.seed"),
        ("3.positive\na", "rows.csv", "wired to node 6"),
        ("6.text,6.TEXT\na,b", "rows.csv", "given twice"),
        ('6.text\na\n"never closed\nb', "rows.csv", "Row 3 cannot be read"),
        ("6.text\ncafé".encode("cp1252"), "rows.csv", "save it as 'CSV UTF-8'"),
        ("6.text\na".encode("utf-16"), "rows.csv", "save it as 'CSV UTF-8'"),
        ('[{"6.text": "a"}]', "rows.json", "one object a line"),
        ('{"6.text": "a"}\n{"7.text": "b"}', "rows.jsonl", "Row 2: The column '7.text'"),
        ('{"6.text": "a", "6.text": "b"}', "rows.jsonl", "given twice"),
    ],
)
def test_a_file_that_is_refused_says_why(rows_in, content, name, message):
    with pytest.raises(BatchError, match=message):
        rows_in(content, name)


def test_a_bad_line_of_json_fails_alone(rows_in):
    rows = rows_in('{"3.seed": 1, "6.text": null}\n{"3.seed": \n{"6.text": ["6", 0]}\n{"3.seed": 4}', "rows.jsonl")
    assert [row.values for row in rows if row.error is None] == [{"3.seed": 1}, {"3.seed": 4}]
    assert [row.number for row in rows if row.error] == [2, 3]


@pytest.mark.parametrize(
    ("cell", "declared", "saved", "value"),
    [
        (" 18446744073709551615 ", "INT", 0, 2**64 - 1),
        ("20,0", "INT", 0, 20),
        ("٤٢", "INT", 0, 42),
        ("12\u202f345\u00a0678", "INT", 0, 12345678),
        ("\uff17\uff0e\uff15", "FLOAT", 1, 7.5),
        ("7,5", "FLOAT", 1, 7.5),
        ("0,125", "FLOAT", 1, 0.125),
        ("FALSE", "BOOLEAN", True, False),
        (1984, "STRING", "", "1984"),
        ("007", "STRING", "", "007"),
        ("Flux/Dev.safetensors", ["flux\\dev.safetensors", "other"], "", "flux\\dev.safetensors"),
        ("2.5", None, 1, 2.5),
    ],
)
def test_a_cell_becomes_what_its_input_takes(cell, declared, saved, value):
    result = typed(cell, declared, saved)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("cell", "declared", "message"),
    [
        ("7.5", "INT", "not a whole number"),
        ("1,000", "INT", "ambiguous"),
        ("1,250", "FLOAT", "ambiguous"),
        ("1.23457E+14", "INT", "lost its last digits"),
        ("10\u00b3", "INT", "not a whole number"),
        ("1\u00bd", "FLOAT", "not a number"),
        ("nan", "FLOAT", "not a number"),
        ("1e999", "FLOAT", "not a number"),
        ("wahr", "BOOLEAN", "neither true nor false"),
    ],
)
def test_a_cell_that_is_wrong_or_ambiguous(cell, declared, message):
    with pytest.raises(RowError, match=message):
        typed(cell, declared, 0)


def test_workflow_files(tmp_path):
    path = tmp_path / "workflow.json"
    for content, encoding in ((NODES, "utf-8-sig"), (NODES, "utf-16"), ({"prompt": NODES}, "utf-8")):
        path.write_text(json.dumps(content), encoding=encoding)
        assert read_workflow(path).nodes == NODES
    for content, message in (("{", "not JSON"), ("[]", "no nodes"), ('{"1": {"inputs": {}}}', "no class_type")):
        path.write_text(content)
        with pytest.raises(BatchError, match=message):
            read_workflow(path)
    with pytest.raises(BatchError, match=r"page's format.*Export \(API\)"):
        read_workflow(next((CHECKOUT / "example_workflows").glob("*.json")))


def keys(seeds, workflow=WORKFLOW):
    rows = (Row(number, {"3.seed": seed}) for number, seed in enumerate(seeds))
    return [row.key for row in Backlog(workflow, rows, io.BytesIO()).without(())]


def test_a_row_is_known_by_its_work_and_not_by_its_place():
    one, two, one_again = keys(["1", "2", "1"])
    assert len({one, two, one_again}) == 3
    assert keys([2, 3, 1])[::2] == [two, one]
    assert keys(["1"], Workflow(NODES | {"6": NODES["6"] | {"_meta": {"title": "Prompt"}}})) == [one]
    assert keys(["1"], Workflow(WORKFLOW.with_values({"3.cfg": 2}))) != [one]


def test_keys_are_those_that_released_manifests_hold():
    assert keys(["1", "1"]) == ["f2f27184debdb167ba681180db034124", "75a3969f7feb0094d57fa034ebb0842d"]


def test_too_many_rows(monkeypatch):
    monkeypatch.setattr(backlog, "MOST_ROWS", 2)
    with pytest.raises(BatchError, match="at most 2 rows"):
        keys("123")


def finished_row(key, prefix="dam"):
    return Row(2, {"6.text": prefix}, key=key, outputs=[Output(prefix, ".png", b"whole")])


@given(st.text(st.characters() | st.sampled_from("./\\:"), max_size=300))
def test_any_prefix_makes_one_plain_name(tmp_path_factory, prefix):
    out = tmp_path_factory.mktemp("out")
    with output_folder(out) as folder:
        folder.record(finished_row("key", prefix))
    ((name,),) = (entry["files"] for entry in manifest(out))
    assert PureWindowsPath(name).parts == (name,)
    assert (out / name).read_bytes() == b"whole"


def test_a_crash_leaves_no_half_file_and_its_half_line_is_passed_over(tmp_path, monkeypatch):
    with output_folder(tmp_path) as folder, monkeypatch.context() as patch:
        folder.record(finished_row("first"))
        patch.setattr("os.fsync", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            folder.record(finished_row("second"))
    assert [path.name for path in tmp_path.glob("*.p*")] == ["00002_dam_first_1.png"]
    with (tmp_path / "manifest.jsonl").open("a") as file:
        file.write('{"version": 1, "key": "sec')
    with output_folder(tmp_path) as folder:
        folder.record(finished_row("third"))
    with output_folder(tmp_path) as folder:
        assert folder.done == {"first", "third"}


@pytest.mark.parametrize("size", [100, 80 << 20])
def test_a_row_is_done_while_its_sources_hold_the_same_bytes_and_its_earlier_files_are_kept(tmp_path, size):
    model, out = tmp_path / "model", tmp_path / "out"

    def rerun(ending):
        """Saves the model anew. Gives whether the row was done, and does it if not."""
        with model.open("wb") as file:
            file.seek(size - size // 50)
            file.write(ending * (size // 50))
        with output_folder(out) as folder:
            if "key" not in folder.done:
                folder.record(Row(2, {}, key="key", sources=fingerprints([model]), outputs=[Output("", "", ending)]))
            return "key" in folder.done

    assert [rerun(ending) for ending in (b"a", b"a", b"b", b"b")] == [False, True, False, True]
    (out / manifest(out)[-1]["files"][0]).unlink()
    assert not rerun(b"b")
    assert [(out / entry["files"][0]).read_bytes() for entry in manifest(out)] == [b"a", b"b", b"b"]
    model.unlink()
    with output_folder(out) as folder:
        assert folder.done == {"key"}


def test_a_released_manifest_without_sources_resumes(tmp_path):
    (tmp_path / "dam.png").touch()
    (tmp_path / "manifest.jsonl").write_text('{"version": 1, "key": "key", "files": ["dam.png"]}\n')
    with output_folder(tmp_path) as folder:
        assert folder.done == {"key"}


def test_a_folder_that_is_in_use_or_has_another_manifest_is_refused(tmp_path):
    with output_folder(tmp_path), pytest.raises(BatchError, match="Another batch"), output_folder(tmp_path):
        pass
    (tmp_path / "manifest.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(BatchError, match="newer Spillway"), output_folder(tmp_path):
        pass
    assert (tmp_path / "manifest.jsonl").read_text() == '{"version": 2}\n'


@pytest.mark.skipif(os.name == "nt", reason="a pipe has no name under /dev/fd")
@pytest.mark.parametrize("rows", ["3.seed,\n1\n2,spare\n", '{"3.seed": "1"}\n{"3.seed": []}\n'])
def test_fault_e1_the_rows_and_the_workflow_may_be_pipes(tmp_path, capsys, request, rows):
    def piped(text):
        reading, writing = os.pipe()
        os.write(writing, text.encode())
        os.close(writing)
        request.addfinalizer(lambda: os.close(reading))
        return f"/dev/fd/{reading}"

    # One row is done and the other cannot run, so ComfyUI is not started.
    with output_folder(tmp_path) as folder:
        folder.record(finished_row(*keys(["1"])))
    files = [piped(json.dumps(NODES)), "--rows", piped(rows), "--out", str(tmp_path)]
    assert main(["batch", *files, "--comfyui", str(comfyui_path())]) == 1
    assert "0 done, 1 done before, 1 failed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("3.seed,6.prompt\n1,a", [], "'6.prompt' names no input"),
        ("3.seed\n\n", [], "has no rows"),
        ("3.seed\n1", ["--rows", "absent.csv"], "absent.csv"),
        ("3.seed\n1", ["--comfyui", "."], "is not ComfyUI's folder"),
        ("3.seed\n1", ["--ray", "--profile"], "nsys on the PATH"),
    ],
)
def test_the_command_refuses_before_any_work(tmp_path, monkeypatch, capsys, rows, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    (tmp_path / "w.json").write_text(json.dumps(NODES))
    (tmp_path / "r.csv").write_text(rows)
    assert main(["batch", "w.json", "--rows", "r.csv", "--out", "out", "--comfyui", str(comfyui_path()), *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
