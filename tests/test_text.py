"""Stop strings, clauses, pacing, and the benchmark's listener: the parts with no tensors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagemesh.bench.report import Sample
from stagemesh.clauses import Clauses, without_markdown
from stagemesh_codec.pacing import Listener
from stagemesh_llm.text import StopStrings


@given(st.lists(st.text("ab", max_size=3), min_size=1), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_stop_strings_do_not_depend_on_tokens(pieces, stops):
    matcher, out = StopStrings(stops), ""
    for i, piece in enumerate(pieces, 1):
        text, stopped = matcher.push(piece, last=i == len(pieces))
        out += text
        if stopped:
            break
    assert (out, stopped) == StopStrings(stops).push("".join(pieces), last=True)
    assert not any(stop in out for stop in stops)


def cut(pieces):
    clauses = Clauses()
    return [clause for piece in pieces for clause in clauses.push(piece)] + clauses.flush()


@given(st.lists(st.sampled_from(["Dr", ".", " ", ",", '"', "1", "word " * 9, "x" * 70, "\n", "!", "。"]), max_size=60))
def test_clauses_depend_on_the_text_alone_and_lose_nothing(pieces):
    text = "".join(pieces)
    assert cut(pieces) == cut([text]) == cut(text)
    assert "".join("".join(cut(pieces)).split()) == "".join(text.split())
    assert all(len(clause) <= 600 for clause in cut(pieces))


def test_clauses_end_where_a_reader_would_pause():
    text = "Yes, Dr. Lee paid 3.50, or so. It was cheap, he said.\n1. Go home"
    assert cut(text) == ["Yes, Dr. Lee paid 3.50, ", "or so. ", "It was cheap, he said.\n", "1. Go home"]
    assert without_markdown("## **Two** * `three`") == "Two * three"


@given(st.floats(0.01, 0.6))
def test_chunks_grow_without_starving_the_listener(real_time_factor):
    listener, now, sizes = Listener(0), 0, []
    for _ in range(60):
        sizes.append(listener.next_chunk(now, 0.2, 3, real_time_factor))
        now += sizes[-1] * real_time_factor
        assert len(sizes) == 1 or now <= listener.dry_at
        listener.sent(sizes[-1], now)
    assert (sizes[0], sizes[-1]) == (0.2, 3)


def test_the_benchmark_hears_silence_and_stalls():
    sample, loud = Sample(0), np.full(24000, 5000, "<i2").tobytes()
    sample.hear(bytes(24001), now=1)  # half a second of silence, cut inside a sample
    sample.hear(loud[1:], now=1.1)
    sample.hear(loud, now=2.4)
    assert (sample.first_audio, sample.first_audible, sample.underruns) == (1, pytest.approx(1.5), 0)
    sample.hear(loud, now=3.6)
    assert (sample.underruns, sample.audio_seconds) == (1, 3.5)
