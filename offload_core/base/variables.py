"""Environment variables that an application's settings may stand in for."""

import os

# By the variable's name. In the environment they would outlive a restart by `exec`, and then override the settings.
from_settings: dict[str, str] = {}


def variable(name: str) -> str:
    return os.environ.get(name, "").strip() or from_settings.get(name, "")


def what_sets(name: str, title: str) -> str:
    """For a message: the setting of that title, if the application has one and the variable does not override it."""
    return f"{title} in Spillway's settings" if name in from_settings and not os.environ.get(name, "").strip() else name
