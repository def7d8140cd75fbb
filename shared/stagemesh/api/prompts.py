"""From what a Python caller has in hand to the JSON of a request."""

import base64
import io
import os
import re
import secrets
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from stagemesh.api.outputs import Audio, Video
from stagemesh.errors import RequestError

Prompt = str | Mapping[str, Any]
MEDIA = ("image", "audio", "video", "mask", "ref_audio")


@dataclass(eq=False)
class Asked:
    id: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, prompt: Prompt, params: Mapping[str, Any]) -> "Asked":
        if not isinstance(prompt, str | Mapping):
            raise TypeError(f"a prompt is a string or a dict, not {type(prompt).__name__}")
        own: dict[str, Any] = {"prompt": prompt} if isinstance(prompt, str) else dict(prompt)
        if "role" in own:
            raise RequestError("A list is a batch of prompts. Give a conversation as `messages=`.", "messages")
        fields = {**params, **own.pop("multi_modal_data", {}), **own}
        fields = {key: value for key, value in fields.items() if value is not None}
        if "sampling_params_list" not in fields:  # which may hold the seed
            fields.setdefault("seed", secrets.randbits(53))
        return cls(str(fields.pop("request_id", uuid.uuid4().hex)), fields)

    def body(self) -> dict[str, Any]:
        """This blocks: it reads files. A batch calls it as each prompt's turn comes, to keep few of them in memory."""
        media = {key: self.fields[key] for key in MEDIA if key in self.fields}
        urls: dict[str, Any] = {
            key: [_url(one, key) for one in (value if isinstance(value, list) else [value])]
            for key, value in media.items()
        }
        return self.fields | urls


def _url(value: Any, key: str) -> str:
    if isinstance(value, str) and re.match(r"(https?://|data:)", value, re.I):
        return value
    return f"data:;base64,{base64.b64encode(_content(value, key)).decode()}"


def _content(value: Any, key: str) -> bytes:
    match value:
        case bytes():
            return value
        case str() | os.PathLike():
            try:
                return Path(value).expanduser().read_bytes()
            except OSError as error:
                raise RequestError(f"Cannot read `{key}`: {error}", key) from None
        case PIL.Image.Image():
            image = value if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else value.convert("RGB")
            image.save(file := io.BytesIO(), "PNG", compress_level=1, exif=value.getexif())
            return file.getvalue()
        case Video():
            return value.data
        case Audio():
            return value.encode()
        case (samples, int(rate)) if key.endswith("audio"):
            return Audio(_floats(np.asarray(samples)), rate).encode()
    kinds = "a path, a URL, bytes, a PIL image, (samples, rate) or an earlier output"
    raise RequestError(f"`{key}` must be {kinds}, and not {type(value).__name__}.", key)


def _floats(samples: Any) -> Any:
    """Libraries differ on whether channels come first, and on whether samples are integers."""
    if samples.dtype.kind in "iu":
        limits = np.iinfo(samples.dtype)
        samples = (samples - float(limits.min)) / 2 ** (limits.bits - 1) - 1
    return (samples.mean(int(np.argmin(samples.shape))) if samples.ndim == 2 else samples).astype(np.float32)


def batch(prompts: Prompt | Sequence[Prompt], params: Mapping[str, Any]) -> list[Asked]:
    return [Asked.of(one, params) for one in ([prompts] if isinstance(prompts, str | Mapping) else prompts)]
