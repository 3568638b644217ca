"""Asks each of the cluster's nodes what it has."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ray

import infc
from infc.errors import InfcError
from infc.runtime.cluster.actors import ActorRef, on_machine
from infc.runtime.cluster.files import ArtifactHandle, RemoteArtifact
from infc.runtime.devices.cuda.discovery import open_driver
from infc.runtime.devices.cuda.driver import Driver
from infc.runtime.fleet.cluster_backend import DriverMaker
from infc.runtime.fleet.placement import DeviceAssignment, Machine, survey
from infc.runtime.timeouts import POLLS, Timeout


@dataclass(frozen=True)
class DriverFactory:
    """How a process on any machine gets its driver."""

    uses_cards: bool
    maker: DriverMaker | None
    artifacts: Sequence[ArtifactHandle]

    @property
    def environment(self) -> dict[str, object] | None:
        """Ray would hide the cards from a process that has reserved none."""
        return {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}} if self.uses_cards else None

    def driver(self) -> Driver | None:
        if not self.uses_cards:
            return None
        return self.maker(list(map(RemoteArtifact, self.artifacts))) if self.maker else open_driver()


def _look(
    version: str, outfit: DriverFactory, taken: Sequence[DeviceAssignment], id: str, name: str
) -> Machine:
    if version != infc.__version__:
        raise InfcError(f"It has infc {infc.__version__}, and the server has {version}.")
    return survey(outfit.driver(), taken, id, name)


def survey_nodes(outfit: DriverFactory, taken: Sequence[DeviceAssignment], seconds: float) -> list[Machine]:
    # A process that has opened a driver holds memory on the cards until it ends.
    look = ray.remote(max_calls=int(outfit.uses_cards), max_retries=0, runtime_env=outfit.environment)(_look)
    nodes, machines = [node for node in ray.nodes() if node["Alive"]], []
    results = [
        look.options(**on_machine(node["NodeID"])).remote(
            infc.__version__, outfit, taken, node["NodeID"], node["NodeName"]
        )
        for node in nodes
    ]
    timeout = Timeout(seconds)
    while (
        ray.wait(results, num_returns=len(results), timeout=seconds / POLLS)[1] and not timeout.has_passed()
    ):
        pass
    for node, result in zip(nodes, results, strict=True):
        try:
            found = ActorRef(None, "infc", node["NodeName"]).get(result, timeout=0)
        except InfcError as error:
            logging.getLogger("infc").warning("%s is left out. %s", node["NodeName"], error)
        else:
            machines.append(replace(found, cores=min(found.cores, int(node["Resources"].get("CPU", 0)))))
    return machines
