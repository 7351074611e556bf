"""What the Comfy registry reads from `pyproject.toml`."""

import tomllib

from testbed.paths import CHECKOUT


def test_the_dependencies_are_static_and_those_that_a_clone_installs():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = (CHECKOUT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    assert "dynamic" not in project
    assert project["dependencies"] == [line for line in lines if not line.startswith("#")]
    assert not any(line.startswith("torch") for line in lines)
