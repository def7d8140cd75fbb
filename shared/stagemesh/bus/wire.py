"""Bytes for a message: an 8-byte length, msgpack, and then its tensors as a safetensors file. Never pickle.

The safetensors layout is written here because the library's `save` and `load` each copy the data. This way a large
tensor is copied once, into the pool, and is read in place.
"""

import warnings
from functools import cache
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.msgpack import Ext

from stagemesh.connector import Connector, Handle
from stagemesh.messages import Tensor

INLINE_LIMIT = 256 << 10
_NUMPY, _TORCH = 1, 2
_CODES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8",
}  # fmt: skip
_DTYPES = {code: name for name, code in _CODES.items()}

Payload = bytes | Handle
payloads: msgspec.msgpack.Decoder[Payload] = msgspec.msgpack.Decoder(Payload)

# Inputs are read-only by contract, which torch has no way to say.
warnings.filterwarnings("ignore", "The given (buffer|NumPy array) is not writable")


class _Entry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_header_decoder = msgspec.json.Decoder(dict[str, _Entry])


@cache
def _code(dtype: object) -> str:
    return _CODES[str(dtype).removeprefix("torch.")]


def _raw(tensor: Tensor) -> memoryview:
    if isinstance(tensor, np.ndarray):
        return tensor.ravel().view(np.uint8).data
    import torch

    flat = tensor.detach().cpu().contiguous().view(-1)  # with one element or none, its stride can be anything
    return memoryview(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy())


def _prefixed(data: bytes, pad: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data + pad * (-len(data) % 8)


def pack(value: Struct) -> list[memoryview]:
    tensors: list[Tensor] = []

    def set_aside(tensor: Tensor) -> Ext:
        if not isinstance(tensor, np.ndarray) and type(tensor).__module__ != "torch":
            raise TypeError(f"a message cannot hold a {type(tensor).__name__}")
        tensors.append(tensor)
        return Ext(_NUMPY if isinstance(tensor, np.ndarray) else _TORCH, b"%d" % (len(tensors) - 1))

    body = memoryview(_prefixed(msgspec.msgpack.encode(value, enc_hook=set_aside), b"\0"))
    if not tensors:
        return [body]
    entries, data, end = {}, [], 0
    for name, tensor in sorted(enumerate(tensors), key=lambda item: -item[1].itemsize):  # keeps each one aligned
        data.append(_raw(tensor))
        entries[name] = _Entry(_code(tensor.dtype), tuple(tensor.shape), (end, end := end + data[-1].nbytes))
    header = msgspec.json.encode(entries)
    return [body, memoryview(_prefixed(header + b" " * (-len(header) % 8), b"")), *data]


def _split(data: memoryview) -> tuple[memoryview, memoryview]:
    size = int.from_bytes(data[:8], "little")
    return data[8 : 8 + size], data[8 + size + -size % 8 :]


def unpack[T](data: memoryview, kind: type[T]) -> T:
    body, rest = _split(data)
    if not rest:
        return msgspec.msgpack.decode(body, type=kind)
    header, buffer = _split(rest)
    entries = _header_decoder.decode(header)

    def tensor(code: int, name: memoryview) -> Any:
        entry = entries[str(name, "ascii")]
        raw, dtype = buffer[slice(*entry.data_offsets)], _DTYPES[entry.dtype]
        if code == _NUMPY:
            return np.frombuffer(raw, dtype).reshape(entry.shape)
        import torch

        if not raw:
            return torch.empty(entry.shape, dtype=getattr(torch, dtype))
        return torch.frombuffer(raw, dtype=getattr(torch, dtype)).view(entry.shape)

    return msgspec.msgpack.decode(body, type=kind, ext_hook=tensor)


def store(connector: Connector, request: str, value: Struct) -> Payload:
    parts = pack(value)
    return b"".join(parts) if sum(map(len, parts)) <= INLINE_LIMIT else connector.put(request, parts)


async def load[T](connector: Connector, payload: Payload, kind: type[T], copy: bool = False) -> T:
    """Raises Stale if the payload was behind a handle and is gone."""
    return unpack(memoryview(payload) if isinstance(payload, bytes) else await connector.get(payload, copy), kind)
