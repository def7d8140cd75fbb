"""A diffusers checkpoint, from which each stage loads the parts that are its own."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from stagemesh.checkpoint import PIPELINE, read_json
from stagemesh.errors import SetupError
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context
from stagemesh.tensors import RECIPES, list_tensors
from stagemesh_diffusion.catalog import FAMILIES, Family
from stagemesh_diffusion.families import diffusers_class

TRANSFORMERS = ("transformer", "transformer_2")
ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "image_encoder", "projection_model")

# Their warnings quote prompts, and their bars would fill a server's log.
for library in (diffusers, transformers):
    library.utils.logging.set_verbosity_error()
    library.utils.logging.disable_progress_bar()
warnings.filterwarnings("ignore", module="torchsde|torch.nn.utils.weight_norm")  # at every step of Stable Audio


class Folder:
    """The parts of any pipeline."""

    def __init__(self, path: Path) -> None:
        self.path, self.index = path, read_json(path / PIPELINE)
        self.parts = {name: kind for name, kind in self.index.items() if isinstance(kind, list) and kind[-1]}

    def kind(self, part: str) -> Any:
        library, name = self.parts[part]
        if library == "transformers" and hasattr(transformers, name):
            return getattr(transformers, name)
        return diffusers_class(name)

    def load(self, part: str, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Any:
        """On the CPU, but for random weights, which are drawn on `device`."""
        kind, folder = self.kind(part), self.path / part
        try:
            if not issubclass(kind, torch.nn.Module):
                return kind.from_pretrained(folder)
            if (folder / RECIPES).exists():
                return _drawn(kind, folder, dtype, device or torch.device("cpu"))
            model, report = kind.from_pretrained(folder, dtype=dtype, use_safetensors=True, output_loading_info=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise SetupError(f"cannot load {folder}: {error}") from None
        if missing := sorted(report["missing_keys"]):
            raise SetupError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}")
        return model.eval().requires_grad_(False)

    def count(self, parts: Sequence[str]) -> int:
        entries = (entry for part in parts if part in self.parts for entry in list_tensors(self.path / part).values())
        return sum(entry.count for entry in entries)


def _drawn(kind: Any, folder: Path, dtype: torch.dtype | None, device: torch.device) -> Any:
    weights = Weights.open(folder, device)
    exact = set(kind._keep_in_fp32_modules or ())
    state = {n: weights[n].to(torch.float32 if exact & set(n.split(".")) else dtype) for n in list_tensors(folder)}
    if issubclass(kind, transformers.PreTrainedModel):
        config = kind.config_class.from_pretrained(folder)
        return kind.from_pretrained(None, config=config, state_dict=state, dtype=dtype).eval().requires_grad_(False)
    with init_empty_weights():
        model = kind.from_config(kind.load_config(folder))
    return Weights.take(state).fill(model)


class Source(Folder):
    """A checkpoint of a listed family. Its `outlines` are the models with no weights."""

    @classmethod
    def of(cls, context: Context, weights: Sequence[str]) -> "Source":
        """Fetches the weights of those parts alone."""
        source = cls(context.model_path(weights), Path(context.spec.model or "").name)
        if hasattr(vae := source.outlines["vae"], "bn"):  # FLUX.2 keeps the scale of its latents among these weights
            (Weights.open(context.model_path(["vae"]) / "vae", torch.device("cpu")) / "bn").fill(vae.bn)
        return source

    def __init__(self, path: Path, title: str) -> None:
        super().__init__(path)
        if (name := self.index.get("_class_name")) not in FAMILIES:
            raise SetupError(f"{name} cannot be split into stages; serve it whole, with the class `pipeline`")
        self.scheduler = self.load("scheduler")
        self.outlines = {
            part: self._outline(part) for part in (*TRANSFORMERS, "vae", "projection_model") if part in self.parts
        }
        configs = {part: model.config for part, model in (self.outlines | {"scheduler": self.scheduler}).items()}
        self.family: Family = FAMILIES[name](title, self.index, configs)
        self.family.prepare(self.scheduler)

    def _outline(self, part: str) -> Any:
        kind = self.kind(part)
        with torch.device("meta"):
            return kind.from_config(kind.load_config(self.path / part))
