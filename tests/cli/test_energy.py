"""Tokens per joule, on cards whose counters lag as NVML's do."""

import asyncio

import pynvml
import pytest

from infc.bench import energy
from infc.bench.workload import Workload, run_workload


class Cards:
    """Two cards on a clock of their own. Each draws 10 W, or 300 W in a request, and counts every 100 ms."""

    def __init__(self):
        self.drawn = [0]
        """One card's millijoules after each millisecond."""

    def sleep(self, seconds, watts=10):
        for _ in range(round(1000 * seconds)):
            self.drawn.append(self.drawn[-1] + watts)

    def count(self, card):
        return self.drawn[(len(self.drawn) - 1) // 100 * 100]

    async def send(self, pieces, tokens, temperature, outcome):
        self.sleep(0.245, watts=300)


@pytest.fixture
def cards(monkeypatch):
    made = Cards()
    monkeypatch.setattr(energy, "time", made)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetTotalEnergyConsumption": made.count,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return made


def joules_of(cards):
    return asyncio.run(run_workload(cards, Workload(1, 4, (8, 8), (2, 2), 0, 1.0, 0), with_energy=True))[2]


def test_a_run_of_one_second_has_all_its_own_energy_and_none_of_the_warm_ups(cards):
    run, most_idle = 2 * 300 * 0.98, 2 * 10 * 0.1
    assert run <= joules_of(cards) <= run + most_idle


def unsupported(*arguments):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize("second_card", [unsupported, lambda: 7])
def test_there_is_no_figure_if_a_cards_counter_is_missing_or_stuck(cards, monkeypatch, second_card):
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetTotalEnergyConsumption",
        lambda card: second_card() if card else cards.count(card),
    )
    assert joules_of(cards) is None
