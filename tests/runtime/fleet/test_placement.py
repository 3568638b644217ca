from dataclasses import replace

import pytest

from infc.artifact.reader import Artifact
from infc.errors import DeviceError
from infc.runtime.devices.registry import platform_for
from infc.runtime.fleet.placement import Machine, ResourceRequest, place
from infc.simulator.driver import simulated_card
from infc.targets.catalog import cards
from infc.utils.sizes import GB


def machine(name, *targets, cores=8, memory=64 * GB, driver=13000):
    found = [
        replace(
            simulated_card(cards()[target]),
            ordinal=ordinal,
            machine=name,
            machine_name=name,
            driver_version=driver,
        )
        for ordinal, target in enumerate(targets)
    ]
    return Machine(name, name, cores, memory, {card: card.memory for card in found})


def needs(artifact, count=1):
    manifest = Artifact(artifact).manifest
    return [
        ResourceRequest(f"replica-{index + 1}", manifest, platform_for(manifest)) for index in range(count)
    ]


def where(placed):
    return [
        [(assignment.machine, assignment.card and assignment.card.ordinal) for assignment in assignments]
        for assignments in placed
    ]


def test_each_stage_goes_to_a_machine_that_has_its_card(cards_artifact):
    machines = [machine("a", "h100", "rtx5090"), machine("b"), machine("c", "rtx3090")]
    assert where(place(needs(cards_artifact), machines, [], None)) == [[("c", 0), ("a", 1)]]


def test_replicas_take_their_own_cards_and_cross_the_network_only_if_they_must(cards_artifact):
    machines = [machine("a", "rtx3090"), machine("b", "rtx5090"), machine("c", "rtx5090", "rtx3090")]
    placed = place(needs(cards_artifact, 2), machines, [], None)
    assert where(placed) == [[("c", 1), ("c", 0)], [("a", 0), ("b", 0)]]
    with pytest.raises(
        DeviceError, match=r"replica-3 needs a card for each of rtx3090.*free cards are: none"
    ):
        place(needs(cards_artifact, 3), machines, [], None)


def test_a_rack_is_placed_whole(cards_artifact):
    machines = [machine(f"m{index}", "rtx3090", "rtx5090") for index in range(32)]
    placed = place(needs(cards_artifact, 32), machines, [], None)
    assert all(first.machine == second.machine for first, second in placed)
    assert len({assignments[0].machine for assignments in placed}) == 32


def test_an_old_driver_is_named_by_its_machine(cards_artifact):
    with pytest.raises(DeviceError, match=r"rtx5090 need a driver.*old's is for CUDA 12\.0"):
        place(
            needs(cards_artifact),
            [machine("new", "rtx3090"), machine("old", "rtx5090", driver=12000)],
            [],
            None,
        )


def test_cpu_stages_spread_out_and_then_share_the_cores(staged_artifact):
    machines = [machine("a"), machine("b", cores=16), machine("head", cores=0), machine("tiny", memory=1)]
    [assignments] = place(needs(staged_artifact), machines, [], None)
    assert [(assignment.machine, assignment.threads) for assignment in assignments] == [("b", 16), ("a", 8)]
    threads = [
        [assignment.threads for assignment in assignments]
        for assignments in place(needs(staged_artifact, 2), machines, [], 6)
    ]
    assert threads == [[3, 3], [3, 3]]
    with pytest.raises(DeviceError, match="--num-cpus"):
        place(needs(staged_artifact), [machine("head", cores=0)], [], None)


def test_a_worker_that_starts_again_avoids_the_others(whole_artifact):
    machines = [machine("a"), machine("b"), machine("c")]
    first, second = place(needs(whole_artifact, 2), machines, [], None)
    left = [each for each in machines if each.id != first[0].machine]
    assert where(place(needs(whole_artifact), left, second, None)) == [[("c", None)]]
