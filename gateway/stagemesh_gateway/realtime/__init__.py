"""The WebSocket /v1/realtime, in OpenAI's protocol."""

from stagemesh_gateway.realtime.session import Session

__all__ = ["Session"]
