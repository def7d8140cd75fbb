"""Turns the files and addresses of a request for an image or a video into a Brief."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from stagemesh.errors import RequestError
from stagemesh.messages import Brief
from stagemesh.settings import Settings
from stagemesh_gateway.fetch import Fetcher
from stagemesh_gateway.media import Decoder

Uploads = dict[str, list[bytes]]
"""By field. Video jobs store these, so a name here keeps its meaning."""

_IMAGES = ("image", "images", "url", "reference_image", "input_reference", "input_references", "image_reference")
_VIDEOS = ("video_reference", "source_video", "control_reference")
_MASKS = ("mask", "mask_image", "video_noise_mask")
FIELDS = _IMAGES + _VIDEOS + _MASKS


async def gather(settings: Settings, body: BaseModel, files: Mapping[str, Sequence[tuple[bytes, str]]]) -> Uploads:
    fetch, uploads = Fetcher(settings), Uploads()
    for field in FIELDS:
        sent = [data for data, _ in files.get(field, ())] + [
            await fetch(url, field) for url in getattr(body, field, ())
        ]
        uploads |= {field: sent} if sent else {}
    return uploads


def decode(settings: Settings, prompt: str, uploads: Uploads, most_frames: int = 0) -> Brief:
    """This blocks. Of a video, it reads at most `most_frames`."""
    decoder = Decoder(settings)
    images, videos, masks = (
        [(data, field) for field in fields for data in uploads.get(field, ())] for fields in (_IMAGES, _VIDEOS, _MASKS)
    )
    for several in (videos, masks):
        if len(several) > 1:
            raise RequestError("A request may have one video and one mask.", several[1][1])
    brief = Brief(prompt, [decoder.image(data, field, low_detail=False).pixels for data, field in images])
    for data, field in videos:
        brief.video = decoder.frames(data, field, most_frames)
    for data, field in masks:
        if field == "video_noise_mask":
            brief.mask = [frame[..., 1].copy() for frame in decoder.frames(data, field, most_frames).frames]
        else:
            brief.mask = [decoder.mask(data, field)]
    return brief
