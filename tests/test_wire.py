import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from stagemesh.bus import wire
from stagemesh.bus.pool import Extents
from stagemesh.messages import Video

TENSORS = arrays.arrays(
    st.sampled_from(["f4", "f2", "f8", "i8", "i2", "u1", "?"]), arrays.array_shapes(min_dims=0, min_side=0)
)


@given(st.lists(st.tuples(TENSORS, st.booleans()), max_size=4))
def test_tensors_come_back_as_they_were_sent(items):
    sent = [torch.from_numpy(array.T.copy()) if as_torch else array.T for array, as_torch in items]
    received = wire.unpack(memoryview(b"".join(wire.pack(Video(sent)))), Video).frames
    for before, after in zip(sent, received, strict=True):
        assert (type(after), after.dtype, after.shape) == (type(before), before.dtype, before.shape)
        assert np.asarray(after).tobytes() == np.asarray(before).tobytes()
        assert np.asarray(after).flags.aligned


def test_the_tensors_are_a_safetensors_file():
    sent = [torch.arange(3, dtype=torch.uint8), torch.randn(4, 6).bfloat16()[:, ::2], torch.tensor([7])]
    loaded = safetensors.torch.load(b"".join(wire.pack(Video(sent))[1:]))
    assert all(torch.equal(loaded[str(i)], tensor) for i, tensor in enumerate(sent))


def test_an_arbitrary_object_is_refused():
    with pytest.raises(TypeError, match="object"):
        wire.pack(Video([object()]))


@given(st.lists(st.integers(-20, 40).filter(bool)))
def test_extents_never_overlap_and_all_come_back(moves):
    extents, held = Extents(10, 110), []
    for move in moves:
        if move < 0 and held:
            extents.give(*held.pop(move % len(held)))
        elif move > 0 and (start := extents.take(move)) is not None:
            held.append((start, move))
        cells = [c for start, size in held for c in range(start, start + size)] + [
            c for f in extents.free for c in range(*f)
        ]
        assert sorted(cells) == list(range(10, 110))
    for extent in held:
        extents.give(*extent)
    assert extents.free == [(10, 110)]
