"""Gets a thinker's hidden states out of vLLM. This is the one module that depends on its model runner's internals.

It runs in vLLM's worker. A subclass of the model copies each step's states into a fixed buffer, which a CUDA graph can
do too. A subclass of the runner's model state sets aside the rows that requests asked for, and the stage fetches them.
"""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers import Qwen2_5OmniPreTrainedModelForConditionalGeneration
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.qwen2_5_omni_thinker import Qwen2_5OmniThinkerForConditionalGeneration
from vllm.model_executor.models.qwen3_omni_moe_thinker import Qwen3OmniMoeThinkerForConditionalGeneration
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from stagemesh_llm.vllm_thinker import KEEP, LAYER


class KeepingState(DefaultModelState):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kept: dict[str, Tensor] = {}  # by "KEY:START:what"
        self._wishes: dict[str, tuple[str, int, int]] = {}  # by request: a key, and the first and last position wanted
        self._step: tuple[Any, Any] | None = None

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if wish := (new_req_data.sampling_params.extra_args or {}).get(KEEP):
            key, prompt, tokens = wish
            length = len(new_req_data.prompt_token_ids)
            self._wishes[new_req_data.req_id] = (
                key,
                0 if prompt else length - 1,
                self.max_model_len if tokens else length,
            )

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._wishes.pop(req_id, None)

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
        inputs = super().prepare_inputs(input_batch, req_states)
        self._step = input_batch, inputs["positions"]
        return inputs

    def postprocess_state(self, *args: Any, **kwargs: Any) -> None:
        super().postprocess_state(*args, **kwargs)
        if not (self._step and self._wishes) or get_tensor_model_parallel_rank():
            return
        batch, positions = self._step
        for i, request in enumerate(batch.req_ids):
            if request in self._wishes:
                (key, first, last), done = self._wishes[request], int(batch.num_computed_tokens_np[i])
                start, end = max(first, done), min(last, done + int(batch.num_scheduled_tokens[i]))
                if start < end:
                    row = int(batch.query_start_loc_np[i]) - done
                    self.kept[f"{key}:{start}:states"] = self.model.states[row + start : row + end].clone()
                    self.kept[f"{key}:{start}:positions"] = positions[:, row + start : row + end].T.float().contiguous()


class _Keeping:
    states: Tensor

    def make_buffer(self, vllm_config: Any) -> None:
        width = vllm_config.model_config.hf_config.text_config.hidden_size
        self.states = torch.zeros(vllm_config.scheduler_config.max_num_batched_tokens, width)
        if layer := vllm_config.additional_config[LAYER]:
            self.language_model.set_aux_hidden_state_layers((layer,))  # type: ignore[attr-defined]

    @staticmethod
    def get_model_state_cls() -> type:
        return KeepingState

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        out = super().forward(*args, **kwargs)  # type: ignore[misc]
        hidden, (tapped,) = out if isinstance(out, tuple) else (out, [out])
        self.states[: len(tapped)] = tapped
        return hidden


class Qwen3Thinker(_Keeping, Qwen3OmniMoeThinkerForConditionalGeneration):  # type: ignore[misc]
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.make_buffer(vllm_config)


class Qwen25Thinker(_Keeping, Qwen2_5OmniThinkerForConditionalGeneration):  # type: ignore[misc]
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.make_buffer(vllm_config)

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        """In a video with sound, vLLM 0.36 places the tokens one off from the reference. This asks the reference."""

        def stacked(key: str) -> Tensor | None:
            media = sorted(mm_features, key=lambda feature: feature.mm_position.offset)
            found = [feature.data[key].data for feature in media if key in feature.data]
            return torch.stack(found).cpu() if found else None

        heard = stacked("use_audio_in_video")
        if heard is None or not heard.any():
            return super().get_mrope_input_positions(input_tokens, mm_features)  # type: ignore[no-any-return]
        reference, ids = Qwen2_5OmniPreTrainedModelForConditionalGeneration(self.config), torch.tensor([input_tokens])
        reference.spatial_merge_size = self.config.vision_config.spatial_merge_size
        positions, shift = reference.get_rope_index(
            ids, stacked("image_grid_thw"), stacked("video_grid_thw"), torch.ones_like(ids), True,
            stacked("audio_feature_lengths"), stacked("second_per_grid_ts"),
        )  # fmt: skip
        return positions[:, 0], int(shift)


class WorkerExtension:
    model_runner: Any

    def stagemesh_states(self) -> bytes:
        state = self.model_runner.model_state
        kept, state.kept = state.kept, {}
        return safetensors.torch.save({name: rows.cpu() for name, rows in kept.items()})
