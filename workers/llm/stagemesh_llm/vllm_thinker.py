"""The stage's side of `vllm_states`: the arguments that put it in place, and the fetching of what it keeps."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import AutoConfig

from stagemesh.checkpoint import read_json
from stagemesh.errors import SetupError
from stagemesh.messages import Prompted, Tensor
from stagemesh_llm.engine import talker_layer

KEEP, LAYER = "stagemesh_keep", "stagemesh_layer"
_PLUGIN = "stagemesh_llm.vllm_states"


def arguments(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    if "thinker_config" not in read_json(path / "config.json"):
        return {}
    if not (config := AutoConfig.from_pretrained(path, trust_remote_code=False)).enable_audio_output:
        return {}
    for name, plain in {"pipeline_parallel_size": 1, "data_parallel_size": 1, "speculative_config": None}.items():
        if given.get(name, plain) != plain:
            raise SetupError(f"option `vllm`: a thinker's states cannot be read with `{name}`")
    return {
        "model_class_overrides": {
            "Qwen3OmniMoeThinkerForConditionalGeneration": f"{_PLUGIN}:Qwen3Thinker",
            "Qwen2_5OmniThinkerForConditionalGeneration": f"{_PLUGIN}:Qwen25Thinker",
        },
        "worker_extension_cls": f"{_PLUGIN}.WorkerExtension",
        "additional_config": {**given.get("additional_config", {}), LAYER: talker_layer(config)},
    }


class States:
    """Lives on vLLM's event loop. One call to the worker brings the rows of every request."""

    def __init__(self, llm: Any) -> None:
        self._llm, self._fetching = llm, asyncio.Lock()
        self._rows: dict[str, dict[str, dict[int, torch.Tensor]]] = {}  # by key, kind and position

    def expect(self, key: str) -> None:
        self._rows[key] = {"states": {}, "positions": {}}

    def forget(self, key: str) -> None:
        del self._rows[key]

    async def _fetch(self, key: str, position: int) -> None:
        async with self._fetching:
            if key in self._rows and position not in self._rows[key]["states"]:
                for name, rows in safetensors.torch.load(
                    (await self._llm.collective_rpc("stagemesh_states"))[0]
                ).items():
                    owner, start, kind = name.split(":")
                    if owner in self._rows:
                        self._rows[owner][kind].update(enumerate(rows, int(start)))

    async def _reach(self, key: str, position: int) -> dict[str, dict[int, torch.Tensor]]:
        await asyncio.shield(self._fetch(key, position))  # a cancelled request must not lose the others' rows
        return self._rows[key]

    async def prompt(self, key: str, ids: list[int]) -> Prompted:
        rows = await self._reach(key, len(ids) - 1)
        positions, states = (torch.stack([rows[kind][i] for i in range(len(ids))]) for kind in ("positions", "states"))
        return Prompted(ids, positions, states)

    async def token(self, key: str, position: int) -> Tensor:
        return (await self._reach(key, position))["states"][position].float().numpy()
