"""The Python API. docs/python.md is its manual."""

from stagemesh.api.omni import AsyncOmni, Omni
from stagemesh.api.outputs import Audio, BatchError, Output, Text, Video
from stagemesh.errors import RequestError, SetupError

__all__ = ["AsyncOmni", "Audio", "BatchError", "Omni", "Output", "RequestError", "SetupError", "Text", "Video"]
