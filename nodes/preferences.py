"""The settings of the whole pack. They are the server's, so they hold for every page, script and batch."""

import json
import logging
import os
import tempfile
import threading
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths

from ..offload_core.facade import AUTO, CACHE_LIMIT_VARIABLE, CACHE_VARIABLE, cache_folder, from_settings, parse_size

logger = logging.getLogger(__name__)

ALL_MODELS_VARIABLE = "SPILLWAY_ALL_MODELS"
FORMAT = 1

_SWITCH = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)


def _unquoted(text: str) -> str:
    """Windows' `set` and its Copy as path keep the quotes."""
    return text.strip().strip("\"'").strip()


def _switch(value: Any) -> bool:
    if (chosen := _SWITCH.get(_unquoted(unicodedata.normalize("NFKC", str(value))).lower())) is None:
        raise ValueError(f"Use Spillway for all models: {value!r} is neither 1 nor 0.")
    return chosen


def _limit(value: Any) -> str:
    text = _unquoted(_text(value, "Cache limit"))
    return "" if parse_size(text or None, "Cache limit") == AUTO else text


def _folder(value: Any) -> str:
    if not (text := _unquoted(_text(value, "Cache folder"))):
        return ""
    folder = Path(os.path.expandvars(text))
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111  Path's own raises for an unknown user.
    if not folder.is_absolute() or "\0" in text:
        raise ValueError(f"Cache folder: {text!r} is not a full path, such as {Path.home() / 'spillway'}.")
    # Whoever can reach the server can write to these or read them, and compiled kernels are loaded from the cache.
    for name in ("input", "output", "temp", "user"):
        served = getattr(folder_paths, f"get_{name}_directory")()
        if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(served)):
            raise ValueError(f"Cache folder: {text!r} is inside ComfyUI's {name} folder. Choose one outside it.")
    return str(folder)


def _text(value: Any, label: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{label}: {value!r} is not text.")
    return value


class _Setting(NamedTuple):
    variable: str
    default: bool | str
    parse: Callable[[Any], bool | str]


_SETTINGS = {
    "all_models": _Setting(ALL_MODELS_VARIABLE, False, _switch),
    "cache_folder": _Setting(CACHE_VARIABLE, "", _folder),
    "cache_limit": _Setting(CACHE_LIMIT_VARIABLE, "", _limit),
}


class Preferences:
    """An environment variable that was set at the start overrides its setting."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._problems: dict[str, str] = {}
        self._values = {name: setting.default for name, setting in _SETTINGS.items()}
        self._fixed = {name for name, setting in _SETTINGS.items() if _unquoted(os.environ.get(setting.variable, ""))}
        try:
            stored = self._stored()
        except ValueError as error:
            self._problems["file"], stored = str(error), {}
        for name, setting in _SETTINGS.items():
            try:
                if name in self._fixed:  # The core reads the cache's two itself, by its own rules.
                    given = os.environ[setting.variable]
                    self._values[name] = _switch(given) if name == "all_models" else _unquoted(given)
                else:
                    self._apply(name, setting.parse(stored.get(name, setting.default)))
            except ValueError as error:
                self._problems[name] = f"{error} It comes from {setting.variable if name in self._fixed else path}."
        for problem in self._problems.values():
            logger.error("Spillway: %s", problem)

    @property
    def all_models(self) -> bool:
        return bool(self._values["all_models"])

    def shown(self) -> dict[str, Any]:
        return {
            "values": dict(self._values),
            "variables": {name: _SETTINGS[name].variable for name in sorted(self._fixed)},
            "cache_folder_in_use": str(cache_folder()),
            "problems": list(self._problems.copy().values()),
        }

    def change(self, name: str, typed: Any) -> None:
        """Raises ValueError or OSError, and then nothing has changed."""
        if name not in _SETTINGS:
            raise ValueError(f"name must be one of {', '.join(_SETTINGS)}.")
        if name in self._fixed:
            raise ValueError(f"{_SETTINGS[name].variable} is set, and overrides this setting.")
        value = _SETTINGS[name].parse(typed)
        if name == "cache_folder" and value:
            _require_writable(Path(str(value)))
        with self._lock:
            # Read again, since another ComfyUI may share the file.
            _write_whole(self._path, self._stored(replacing_damage=True) | {"format": FORMAT, name: value})
            self._apply(name, value)
            self._problems.pop(name, None)
            self._problems.pop("file", None)

    def _apply(self, name: str, value: bool | str) -> None:
        self._values[name] = value
        if isinstance(value, str):
            from_settings[_SETTINGS[name].variable] = value

    def _stored(self, replacing_damage: bool = False) -> dict[str, Any]:
        try:
            stored = json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise ValueError(f"{self._path} cannot be read: {error.strerror}.") from None
        except ValueError:
            stored = None
        if not isinstance(stored, dict):
            if not replacing_damage:
                raise ValueError(f"{self._path} is not a JSON object, so the defaults hold. A change writes it anew.")
            self._path.replace(self._path.with_suffix(".damaged"))
            return {}
        if stored.get("format", FORMAT) != FORMAT:
            raise ValueError(f"{self._path} is in another format than {FORMAT}. Update Spillway, or delete that file.")
        return stored


def preferences_path() -> Path:
    """ComfyUI serves no file of a system user's folder."""
    return Path(folder_paths.get_system_user_directory("spillway")) / "settings.json"


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except FileNotFoundError:
        raise ValueError(f"Cache folder: {folder.parent} does not exist.") from None
    except FileExistsError:
        raise ValueError(f"Cache folder: {folder} is a file.") from None
    except OSError as error:
        raise ValueError(f"Cache folder: {folder} cannot be written to: {error.strerror}.") from None


def _write_whole(path: Path, values: dict[str, Any]) -> None:
    """A crash leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(json.dumps(values, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
