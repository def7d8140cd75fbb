from hypothesis import given
from hypothesis import strategies as st

from stagemesh_llm.native.scheduler import PAGE, Scheduler, Slot

PAGES = 6
ARRIVALS = st.lists(
    st.tuples(
        st.integers(0, 30),
        st.integers(1, 4 * PAGE),
        st.integers(1, 2 * PAGE),
        st.sampled_from([None, 0, PAGE, 3 * PAGE + 5, 999]),  # how far it is like the others; None has media
        st.none() | st.integers(0, 90),
    ),
    max_size=10,
)


@given(ARRIVALS, st.integers(1, 100), st.integers(0, PAGES))
def test_every_sequence_ends_and_every_page_is_accounted_for(arrivals, budget, kept):
    scheduler, live, cached, texts = Scheduler(PAGES, budget, kept), {}, {}, {}
    for step in range(10_000):
        for arrival, prompt, output, alike, abort in arrivals:
            if arrival == step:
                text = [0 if at < (alike or 0) else len(texts) + 1 for at in range(prompt + output)]
                scheduler.add(slot := Slot(prompt, alike is None, text=None if alike is None else text))
                texts[slot] = text
                live[slot] = prompt + output, abort
        spans, fresh = scheduler.next()
        assert spans or not live
        used = {page for slot in live for page in slot.pages}
        assert sorted([*scheduler.free, *scheduler.idle, *used]) == list(range(PAGES)) and len(scheduler.idle) <= kept
        assert sum(end - start for _, start, end in spans if end - start > 1) <= budget
        assert sum(slot.encodes and not start for slot, start, _ in spans) <= 1
        cached = {place: token for place, token in cached.items() if place[0] not in fresh}
        for slot, start, end in spans:
            cached |= {(slot.pages[at // PAGE], at % PAGE): texts[slot][: at + 1] for at in range(start, end)}
            assert all(cached[slot.pages[at // PAGE], at % PAGE] == texts[slot][: at + 1] for at in range(end))
            assert not any((slot.pages[at // PAGE], at % PAGE) in cached for at in range(end, end + -end % PAGE))
            slot.length += end == slot.length
        scheduler.share(spans)
        for slot, (final, abort) in list(live.items()):
            if slot.length == final or abort == step:
                scheduler.remove(slot)
                del live[slot]
        if step > 30 and not live:
            break
    assert not live and len(scheduler.free) + len(scheduler.idle) == PAGES


def test_a_long_prompt_does_not_hold_up_decoding():
    scheduler, decoding, long = Scheduler(100, 16), Slot(1), Slot(1000)
    scheduler.add(decoding)
    scheduler.next()
    scheduler.add(long)
    decoding.length += 1
    assert scheduler.next()[0] == [(decoding, 1, 2), (long, 0, 16)]
