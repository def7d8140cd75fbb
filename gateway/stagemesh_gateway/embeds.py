"""Reads prompt embeddings in the form that vLLM's clients send: one tensor, written by `torch.save`.

That is a zip of a pickle and the raw data. The pickle is only scanned for its numbers, and never run.
"""

import io
import pickletools
import zipfile

import numpy as np

from stagemesh.errors import RequestError
from stagemesh.messages import Tensor

_STORAGES = {"torch FloatStorage": "<f4", "torch HalfStorage": "<f2", "torch BFloat16Storage": "<u2"}


def load(data: bytes) -> Tensor:
    """Returns float32 [tokens, hidden]."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        files = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if files["data.pkl"].file_size > 4096 or any(info.compress_type for info in files.values()):
            raise ValueError
        ops = [(op.name, arg) for op, arg, _ in pickletools.genops(archive.read(files["data.pkl"]))]
        rebuild, storage, _ = (str(arg) for name, arg in ops if name == "GLOBAL")
        _, offset, *layout = (int(str(arg)) for name, arg in ops if name.startswith("BININT"))
        flat = np.frombuffer(archive.read(files["data/0"]), _STORAGES[storage])
        shape, strides = layout[: len(layout) // 2], [stride * flat.itemsize for stride in layout[len(layout) // 2 :]]
        view: Tensor = np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, strides)  # checks the bounds
        if (
            rebuild != "torch._utils _rebuild_tensor_v2"
            or shape[:-2] not in ([], [1])
            or not 0 < view.size <= flat.size
        ):
            raise ValueError
        view = view.reshape(shape[-2], shape[-1])
    except Exception:  # a broken zip or pickle raises one of a dozen kinds
        message = "`prompt_embeds` must be base64 of `torch.save` of one [tokens, hidden] tensor of floats."
        raise RequestError(message, "prompt_embeds") from None
    embeds = (view.astype(np.uint32) << 16).view(np.float32) if view.dtype.kind == "u" else view.astype(np.float32)
    if not np.isfinite(embeds).all():
        raise RequestError("`prompt_embeds` holds NaN or infinity.", "prompt_embeds")
    return embeds
