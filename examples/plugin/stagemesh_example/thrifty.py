"""A platform: a CPU that computes in 16 bits. A CPU is never detected, so STAGEMESH_PLATFORM=thrifty chooses it."""

from typing import Any

from stagemesh.platforms import Platform


class Thrifty(Platform):
    def dtype(self, stored: Any) -> Any:
        import torch  # not at the top: platforms are listed where there is no torch

        return torch.bfloat16


THRIFTY = Thrifty("thrifty", "cpu", loopback="GLOO_SOCKET_IFNAME")
