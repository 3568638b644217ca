from hypothesis import given
from hypothesis import strategies as st

from infc.artifact.pages import PAGE_TOKENS
from infc.runtime.scheduler import Scheduler, Sequence

REQUESTS = st.lists(
    st.tuples(st.integers(1, 90), st.integers(1, 70), st.integers(0, 2), st.integers(0, 30)),
    min_size=1,
    max_size=12,
)


@given(REQUESTS, st.integers(6, 20), st.integers(1, 6), st.integers(6, 40))
def test_every_request_ends_and_no_page_leaks_or_has_two_owners(requests, pages, max_batch, step_tokens):
    scheduler, ends = Scheduler(pages, max_batch, step_tokens), {}
    for clock in range(20_000):
        for prompt, new, priority, arrival in requests:
            if arrival == clock:
                scheduler.add(sequence := Sequence([0] * prompt, priority))
                ends[sequence] = min(prompt + new, pages * PAGE_TOKENS)
        planned = scheduler.plan()
        assert bool(planned) == bool(ends)
        assert len(planned) <= max_batch and sum(count for _, count in planned) <= step_tokens
        owned = [page for sequence in ends for page in sequence.pages]
        assert sorted(owned + scheduler.free_pages) == list(range(pages))
        for sequence, count in planned:
            sequence.computed += count
            assert sequence.computed <= min(len(sequence.tokens), len(sequence.pages) * PAGE_TOKENS)
            if not sequence.gap:
                sequence.tokens.append(0)
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
                del ends[sequence]
        if clock > 30 and not ends:
            break
    assert not ends and len(scheduler.free_pages) == pages


def test_decodes_go_before_an_earlier_long_prompt():
    scheduler, long, short = Scheduler(100, 4, 32), Sequence([0] * 500), Sequence([0])
    scheduler.add(long)
    scheduler.add(short)
    assert scheduler.plan() == [(short, 1), (long, 31)]
