from array import array

import numpy as np
import pytest

from infc.runtime.cache.keys import extend_keys
from infc.runtime.fleet.routing import Router, WorkerLoad


def keys(*parts):
    """Each part is a number of pages, and what tells them from others."""
    extend_keys(found := [], b"", array("i", [mark for pages, mark in parts for _ in range(16 * pages)]))
    return found


@pytest.fixture
def loads():
    return {"a": WorkerLoad(1000), "b": WorkerLoad(1000)}


def test_unrelated_prompts_are_spread_evenly(loads):
    router = Router()
    assert sorted(router.open(loads, keys((4, mark)), 1).worker for mark in range(8)) == ["a"] * 4 + ["b"] * 4


def test_a_conversation_returns_to_its_replica_though_the_other_is_idle(loads):
    router = Router()
    first = router.open(loads, keys((60, 1)), 1)
    router.close(first, keys((60, 1), (5, 2)))
    router.open({first.worker: loads[first.worker]}, keys((1, 9)), 2)
    assert router.open(loads, keys((60, 1), (5, 2), (1, 3)), 1).worker == first.worker


def test_a_prefix_that_all_share_does_not_leave_a_replica_idle(loads):
    router = Router()
    routes = [router.open(loads, keys((200, 1), (2, 100 + user)), 1) for user in range(16)]
    assert abs(loads["a"].choices - loads["b"].choices) <= 2
    for route in routes:
        router.close(route)
    assert [(load.choices, load.prefill_tokens) for load in loads.values()] == [(0, 0), (0, 0)]


def test_a_short_prompt_avoids_a_replica_that_is_prefilling_a_long_one(loads):
    router = Router()
    prefilling = router.open(loads, keys((500, 1)), 1)
    assert {router.open(loads, keys((1, mark)), 1).worker for mark in range(2, 8)} == set(loads) - {
        prefilling.worker
    }


def test_a_replica_is_taken_to_forget_the_ends_of_old_prompts_first():
    load = WorkerLoad(10)
    load.remember(keys((8, 1)))
    load.remember(keys((5, 2)))
    assert (load.hits(keys((8, 1))), load.hits(keys((5, 2)))) == (5, 5)


@pytest.mark.parametrize("replicas", [2, 8])
def test_conversations_hit_within_five_points_of_one_replica(replicas):
    def hit_rate(count):
        router, loads, random = (
            Router(),
            {n: WorkerLoad(10**6) for n in range(count)},
            np.random.default_rng(0),
        )
        histories = [[(20, user % 2), (30, 100 + user)] for user in range(6 * replicas)]
        open_routes, hits, pages = {}, 0, 0
        for turn in range(8 * len(histories)):
            if len(open_routes) == 4 * replicas:
                user = list(open_routes)[random.integers(len(open_routes))]
                histories[user].append((6, 10_000 + turn))
                router.close(open_routes.pop(user), keys(*histories[user]))
            user = random.choice([each for each in range(len(histories)) if each not in open_routes])
            histories[user].append((3, 1000 + turn))
            route = open_routes[user] = router.open(loads, prompt := keys(*histories[user]), 1)
            hits, pages = hits + len(prompt) - route.prefill_tokens // 16, pages + len(prompt)
            route.end_prefill()
        return hits / pages

    assert hit_rate(replicas) > hit_rate(1) - 0.05
