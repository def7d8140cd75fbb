"""The LoRA adapters that the operator has listed. All stay loaded, and one at a time is switched on."""

from collections.abc import Mapping
from typing import Any

import safetensors

from stagemesh.checkpoint import Checkpoint
from stagemesh.errors import SetupError
from stagemesh.messages import Lora
from stagemesh_diffusion.arguments import takes

Listed = dict[str, str | dict[str, str]]
"""For each name, a file, or a file for each of a model's transformers."""


class Adapters:
    def __init__(self, pipeline: Any, models: Mapping[str, Any], listed: Listed) -> None:
        self._models, self._active = models, dict[str, Lora | None]()
        self._ids: dict[tuple[str, str], str] = {}  # a name may hold dots, and peft's may not
        for name, files in listed.items():
            for part, file in (files if isinstance(files, dict) else {next(iter(models)): files}).items():
                if part not in models:
                    raise SetupError(f"LoRA {name!r}: this model has no {part!r}, only {', '.join(models)}")
                self._ids[part, name] = f"adapter{len(self._ids)}x"
                try:
                    _load(pipeline, models[part], file, self._ids[part, name])
                except (OSError, ValueError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
                    raise SetupError(f"LoRA {name!r}: {error}") from None
                models[part].disable_lora()

    def use(self, part: str, lora: Lora | None) -> None:
        model, lora = self._models[part], lora if lora and (part, lora.name) in self._ids else None
        if lora != self._active.get(part):
            if lora:
                model.enable_lora()
                model.set_adapters(self._ids[part, lora.name], lora.scale)
            else:
                model.disable_lora()
            self._active[part] = lora


def _load(pipeline: Any, model: Any, file: str, adapter: str) -> None:
    """A pipeline's own `load_lora_weights` may also rewrite norms and widen layers, which every request would feel."""
    if not hasattr(pipeline, "lora_state_dict"):
        raise ValueError(f"diffusers has no LoRA for {pipeline.__name__}")
    if not file.endswith(".safetensors"):
        raise ValueError(f"{file!r} must be a .safetensors file, on this disk or as owner/name/file")
    flags = dict.fromkeys({"return_alphas"} & takes(pipeline.lora_state_dict).keys(), True)
    path = Checkpoint(file).download()
    state, *alphas, metadata = pipeline.lora_state_dict(
        path.parent, weight_name=path.name, return_lora_metadata=True, **flags
    )
    prefix = "unet" if "UNet" in type(model).__name__ else "transformer"
    modules = dict(model.named_modules())
    for key in state:
        layer = key.removeprefix(f"{prefix}.").partition(".lora")[0].partition(".lokr")[0]
        if not key.startswith(f"{prefix}.") or layer not in modules:
            raise ValueError(
                f"it changes {key}, and only adapters for layers of the {prefix} can be switched per request"
            )
    if not state:
        raise ValueError(f"{file} holds no adapter")
    alphas = alphas[0] if alphas else None
    model.load_lora_adapter(state, prefix, adapter_name=adapter, network_alphas=alphas, metadata=metadata)
