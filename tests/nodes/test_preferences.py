"""The pack's settings: their file, their variables and their routes."""

import json
import os
import urllib.error
from pathlib import Path

import folder_paths
import pytest

from spillway.nodes.preferences import Preferences
from spillway.offload_core.base.cache_folder import cache_folder
from spillway.offload_core.base.variables import from_settings, variable

VARIABLES = ("SPILLWAY_ALL_MODELS", "SPILLWAY_CACHE_DIR", "SPILLWAY_CACHE_LIMIT")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """As a new process would, with just these variables."""

    def started(**variables):
        from_settings.clear()
        for name in VARIABLES:
            monkeypatch.setenv(name, variables.get(name, ""))
        return Preferences(tmp_path / "system" / "settings.json")

    yield started
    from_settings.clear()


def test_changes_hold_at_once_and_after_a_restart(start, tmp_path):
    preferences, folder = start(), tmp_path / "my cache (日本語)"
    assert preferences.shown()["values"] == {"all_models": False, "cache_folder": "", "cache_limit": ""}
    for name, typed in {"all_models": True, "cache_folder": f' "{folder}" ', "cache_limit": " 1,5 tb"}.items():
        preferences.change(name, typed)
    for load in (lambda: preferences, start):
        assert (load().all_models, cache_folder(), variable("SPILLWAY_CACHE_LIMIT")) == (True, folder, "1,5 tb")
    stored = json.loads((tmp_path / "system" / "settings.json").read_bytes())
    assert stored == {"format": 1, "all_models": True, "cache_folder": str(folder), "cache_limit": "1,5 tb"}
    preferences.change("cache_folder", "")
    assert cache_folder() == Path.home() / ".cache" / "spillway"


def test_a_variable_overrides_its_setting(start):
    start().change("all_models", True)
    for typed, is_on in {"1": True, '"1"': True, "True ": True, "\uff11": True, "0": False, "OFF": False}.items():
        assert start(SPILLWAY_ALL_MODELS=typed).all_models == is_on
    preferences = start(SPILLWAY_ALL_MODELS="maybe", SPILLWAY_CACHE_LIMIT="9 GB")
    assert not preferences.all_models
    assert "'maybe' is neither 1 nor 0. It comes from SPILLWAY_ALL_MODELS" in preferences.shown()["problems"][0]
    with pytest.raises(ValueError, match="SPILLWAY_CACHE_LIMIT is set"):
        preferences.change("cache_limit", "1 GB")
    assert variable("SPILLWAY_CACHE_LIMIT") == "9 GB"


def test_a_bad_value_names_its_cause_and_changes_nothing(start, tmp_path):
    (tmp_path / "file").touch()
    preferences = start()
    for name, typed, cause in [
        ("cache_limit", "lots", "Cache limit: 'lots' is not a size"),
        ("cache_folder", "cache", "is not a full path"),
        ("cache_folder", "~nobody here/cache", "is not a full path" if os.name != "nt" else "Cache folder"),
        ("cache_folder", str(tmp_path / "absent" / "cache"), "absent does not exist"),
        ("cache_folder", str(tmp_path / "file"), "is a file"),
        ("cache_folder", f"{folder_paths.get_output_directory()}/../input/cache", "inside ComfyUI's input folder"),
        ("colour", "red", "name must be one of"),
    ]:
        with pytest.raises(ValueError, match=cause):
            preferences.change(name, typed)
    assert preferences.shown() == start().shown()
    assert not (tmp_path / "system").exists()


def test_a_failed_write_leaves_the_old_file_and_value(start, monkeypatch, tmp_path):
    def fail(_):
        raise OSError

    (preferences := start()).change("all_models", True)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError):
        preferences.change("all_models", False)
    assert preferences.all_models and start().all_models
    assert [path.name for path in (tmp_path / "system").iterdir()] == ["settings.json"]


def test_a_file_that_was_edited_damaged_or_written_by_a_later_version(start, tmp_path):
    (path := tmp_path / "system" / "settings.json").parent.mkdir()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text('{"all_models": "yes",\r\n"cache_limit": 5, "new": 1}', encoding)
        assert start().all_models and "5 is not text" in start().shown()["problems"][0]
    start().change("cache_limit", "5 GB")
    assert json.loads(path.read_bytes())["new"] == 1
    path.write_text('{"all_models": tr')
    preferences = start()
    assert "is not a JSON object" in preferences.shown()["problems"][0]
    preferences.change("all_models", True)
    assert (preferences.shown()["problems"], path.with_suffix(".damaged").read_text()) == ([], '{"all_models": tr')
    path.write_text('{"format": 2, "all_models": true}')
    assert not start().all_models
    with pytest.raises(ValueError, match="another format"):
        start().change("all_models", True)


def test_the_routes(running_server):
    def change(name, value):
        return running_server.request("/spillway/settings/change", {"name": name, "value": value})

    assert change("cache_limit", "100 GB")["values"]["cache_limit"] == "100 GB"
    assert json.loads((running_server.base_directory / "user" / "__spillway" / "settings.json").read_bytes())
    for name, value, cause in [("all_models", "yes", "of type bool"), ("cache_limit", "6,144 MB", "is ambiguous")]:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            change(name, value)
        assert (refusal.value.code, cause in refusal.value.read().decode()) == (400, True)
    assert change("cache_limit", "auto") == running_server.request("/spillway/settings/list", {})
    assert change("cache_limit", "")["variables"] == {"cache_folder": "SPILLWAY_CACHE_DIR"}
