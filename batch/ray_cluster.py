"""Joins a Ray cluster, or starts one that stays on this machine."""

import contextlib
import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from .work import BatchError

LOCAL = "local"
_HOME_VARIABLE = "USERPROFILE" if os.name == "nt" else "HOME"


def private_environment(home: Path) -> dict[str, str]:
    """For a cluster on loopback that reports nothing, and that other users cannot join.

    Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless a file at home says.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", encoding="utf-8")
    (home / "token").write_text(secrets.token_hex(32), encoding="utf-8")
    return {
        _HOME_VARIABLE: str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this binds to loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Ray may still report that they are off.
    }


@contextlib.contextmanager
def connected(address: str) -> Iterator[Path]:
    """Gives the folder of Ray's logs."""
    if address.startswith(("ray://", "http://", "https://")):
        raise BatchError("Ray Data needs the cluster itself. Run the batch on one of its nodes, with --ray auto.")
    with contextlib.ExitStack() as stack:
        options: dict[str, object] = {}
        if address == LOCAL:
            # The workers find the user's caches at the real home.
            options = {"include_dashboard": False, "runtime_env": {"env_vars": {_HOME_VARIABLE: str(Path.home())}}}
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="spillway-ray-"))
            # Under Nsight, Ray starts whichever `python` the PATH has.
            search = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
            stack.enter_context(_environment(private_environment(Path(home)) | {"PATH": search}))
        import ray  # It reads some of those variables as it is imported.

        try:
            cluster = ray.init(address, logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise BatchError(f"Could not join a Ray cluster at {address!r}: {error}") from None
        stack.callback(ray.shutdown)
        yield Path(cluster.address_info["session_dir"]) / "logs"


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
