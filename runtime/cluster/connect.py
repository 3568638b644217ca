"""Joins a cluster. It checks for Ray and for the address before Ray is imported."""

import os
import socket
from importlib.util import find_spec
from urllib.parse import urlsplit

from infc.artifact.reader import Artifact
from infc.errors import InfcError
from infc.runtime.config import EngineConfig
from infc.runtime.devices.registry import Driver, DriverMaker
from infc.runtime.fleet.launcher import ClusterBackend, LocalCluster
from infc.utils.progress import Progress

_CONNECT_SECONDS = 5
_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A late call must not start a cluster of its own.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # When one stage fails, the steps behind it fail too, and nobody asks for those.
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
    # Something else may be listening at the address.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "5",
}
"""Ray reads them as it is imported."""


def open_cluster(
    artifacts: list[Artifact], config: EngineConfig, driver: Driver | DriverMaker | None, progress: Progress
) -> ClusterBackend:
    """The cluster that the configuration names, or else this process. `artifacts` has one for each worker."""
    if (address := config.cluster) is None:
        return LocalCluster(config, driver(artifacts) if callable(driver) else driver)
    if not (driver is None or callable(driver)):
        raise InfcError("A driver belongs to one process. For a cluster, give a function that makes one.")
    if not find_spec("ray"):
        raise InfcError('--cluster needs Ray. Run `pip install "infc[cluster]"` on every machine.')
    if address != "auto":
        _check_address(address)
    for name, value in _RAY_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from infc.runtime.cluster.ray_cluster import RayCluster

    return RayCluster(address, artifacts, config.device, driver, progress)


def _check_address(address: str) -> None:
    """Fail at once if nothing listens at the address. Ray itself would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or parts.netloc != address:
        raise InfcError(
            f"--cluster {address[:80]!r} is not an address. Give the HOST:PORT that `ray start --head` printed, "
            "or `auto`, and run infc on one of the cluster's machines."
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InfcError(
            f"No cluster answers at {address}: {getattr(error, 'strerror', None) or error}. "
            "Start one with `ray start --head`, and check the address and the firewall."
        ) from None
