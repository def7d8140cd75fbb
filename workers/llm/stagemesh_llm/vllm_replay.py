"""A vLLM logits processor that makes a resumed sequence repeat the tokens that were already delivered."""

from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

FORCED = "stagemesh_forced"


class Replay(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._states = req_states
        self._forced: dict[int, torch.Tensor] = {}  # by request slot

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._forced.pop(req_idx, None)
        if tokens := (sampling_params.extra_args or {}).get(FORCED):
            self._forced[req_idx] = torch.tensor(tokens, device=self._states.device)
        return bool(tokens)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        for slot in self._forced.keys() & set(ctx.idx_mapping_np.tolist()):
            tokens = self._forced[slot]
            step = ctx.pos + 1 - int(self._states.prompt_len.np[slot])
            rows = ((ctx.expanded_idx_mapping == slot) & (step >= 0) & (step < len(tokens))).nonzero()[:, 0]
            logits[rows] = -torch.inf
            logits[rows, tokens[step[rows]]] = 0
        return logits
