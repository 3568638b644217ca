"""Asks each of the cluster's nodes what it has."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import ray

import infc.version
from infc.artifact.schema.manifest import Manifest
from infc.errors import InfcError
from infc.runtime.cluster.actors import ActorRef, on_machine
from infc.runtime.cluster.files import RemoteArtifact
from infc.runtime.devices.base import Platform
from infc.runtime.devices.registry import DriverMaker, platform_for
from infc.runtime.fleet.placement import DeviceAssignment, Machine, survey
from infc.runtime.timeouts import POLLS, Timeout


@dataclass(frozen=True)
class PlatformFactory:
    """How a process on any machine gets the platforms of the workers' artifacts."""

    device: str
    make_driver: DriverMaker | None
    artifacts: Sequence[RemoteArtifact]

    def make(self, manifest: Manifest) -> Platform:
        maker = self.make_driver and partial(self.make_driver, self.artifacts)
        return platform_for(manifest, self.device, maker)

    def make_all(self) -> list[Platform]:
        return [self.make(artifact.manifest) for artifact in self.artifacts]

    @property
    def environment(self) -> dict[str, object] | None:
        """Ray would hide the cards from a process that has reserved none."""
        names = filter(None, (platform.visibility_variable for platform in self.make_all()))
        variables = {f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in names}
        return {"env_vars": variables} if variables else None


def _survey_here(
    version: str, platforms: PlatformFactory, taken: Sequence[DeviceAssignment], id: str, name: str
) -> Machine:
    if version != infc.version.__version__:
        raise InfcError(f"It has infc {infc.version.__version__}, and the server has {version}.")
    return survey(platforms.make_all(), taken, id, name)


def survey_nodes(
    platforms: PlatformFactory, taken: Sequence[DeviceAssignment], seconds: float
) -> list[Machine]:
    # A process that has opened a driver holds memory on the cards until it ends.
    environment = platforms.environment
    task = ray.remote(max_calls=int(bool(environment)), max_retries=0, runtime_env=environment)(_survey_here)
    nodes, machines = [node for node in ray.nodes() if node["Alive"]], []
    results = [
        task.options(**on_machine(node["NodeID"])).remote(
            infc.version.__version__, platforms, taken, node["NodeID"], node["NodeName"]
        )
        for node in nodes
    ]
    timeout, pending = Timeout(seconds), results
    while pending and not timeout.has_passed():
        _, pending = ray.wait(pending, num_returns=len(pending), timeout=seconds / POLLS)
    for node, result in zip(nodes, results, strict=True):
        try:
            found = ActorRef(None, "infc", node["NodeName"]).get(result, timeout=0)
        except InfcError as error:
            logging.getLogger("infc").warning("%s is left out. %s", node["NodeName"], error)
        else:
            machines.append(replace(found, cores=min(found.cores, int(node["Resources"].get("CPU", 0)))))
    return machines
