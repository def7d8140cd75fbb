"""Finds a model on disk or on the Hugging Face hub."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stagemesh import typos
from stagemesh.errors import SetupError

# None is run: pickles are read with `weights_only`, and Python is parsed. Those go by name, as many are only copies.
FILES = [
    "*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.tiktoken", "spk_dict.pt", "codec.pth",
    "cosyvoice3.yaml", "llm.pt", "flow.pt", "hift.pt", "campplus.onnx", "speech_tokenizer_v3.onnx",
    "system_prompt.py",
]  # fmt: skip
PIPELINE = "model_index.json"  # a diffusers checkpoint, which has a folder for each of its parts
# Such a checkpoint often holds its weights again: in one file at the top, and in other precisions.
_COPIES = ["*.fp16*", "*.bf16*", "*.non_ema*"]
CONFIGS = PIPELINE, "config.json", "cosyvoice3.yaml"  # the first that is there, and holds more than "{}"
SAMPLE = 1 << 16
WELL_KNOWN = (  # only to suggest, in place of a mistyped name
    "demo", "Tongyi-MAI/Z-Image-Turbo", "Qwen/Qwen-Image", "Qwen/Qwen-Image-Edit", "black-forest-labs/FLUX.1-dev",
    "Qwen/Qwen3-Omni-30B-A3B-Instruct", "Qwen/Qwen2.5-Omni-7B", "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    *(f"Qwen/Qwen3-TTS-12Hz-1.7B-{kind}" for kind in ("CustomVoice", "VoiceDesign", "Base")),
    "FunAudioLLM/Fun-CosyVoice3-0.5B-2512", "fishaudio/s2-pro", "ByteDance-Seed/BAGEL-7B-MoT", "snu-aidas/Dynin-Omni",
    "tencent/HunyuanImage-3.0-Instruct",
)  # fmt: skip
_CAUSES = {  # the hub's own messages run to many lines
    "RepositoryNotFoundError": "it has no such model, or it is private and needs HF_TOKEN",
    "GatedRepoError": "accept its terms on its page there, and set HF_TOKEN",
    "RevisionNotFoundError": "it has no such revision",
    "RemoteEntryNotFoundError": "it has no config.json or model_index.json there",
    "LocalEntryNotFoundError": "it refused, or cannot be reached",
}


def read_json(file: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {file}: {error}") from None
    return content


def read_tagged(file: Path) -> dict[str, Any]:
    """YAML whose tags name the makers' classes. They are passed over, and the file's name gives the `model_type`."""
    import yaml

    class Untagged(yaml.SafeLoader):
        pass

    def plain(loader: yaml.SafeLoader, _: str, node: yaml.Node) -> Any:
        return loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else None

    Untagged.add_multi_constructor("!", plain)
    try:
        return {"model_type": file.stem, **yaml.load(file.read_bytes(), Untagged)}
    except (OSError, TypeError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {file}: {' '.join(str(error).split())}") from None


class Sizes(NamedTuple):
    total: int  # bytes
    missing: int  # from this disk


@dataclass(frozen=True)
class Checkpoint:
    """`model` is a folder, a file beside its `.json`, a hub id, or a hub id followed by the path of such a file."""

    model: str
    revision: str | None = None

    @property
    def local(self) -> bool:
        return Path(self.model).exists()

    def config(self) -> dict[str, Any]:
        path = self._config_path()
        return read_tagged(path) if path.suffix == ".yaml" else read_json(path)

    def identity(self) -> str:
        """A hub commit, or a digest of local files. It is the same on every host that has the same weights."""
        if not self.local:
            parts = self._config_path().parts
            return parts[len(parts) - parts[::-1].index("snapshots")]
        root = Path(self.model)
        files = [root, self._config_path()] if root.is_file() else [f for kind in FILES for f in root.rglob(kind)]
        digest = hashlib.sha256()
        for file in sorted(files):
            size = file.stat().st_size
            with file.open("rb") as stream:  # 64 spread samples: reading 60 GB would slow every start
                for offset in range(0, size, max(SAMPLE, size // 64)):
                    stream.seek(offset)
                    digest.update(stream.read(SAMPLE))
        return digest.hexdigest()

    def download(self, parts: Sequence[str] = ("*",), code: bool = False) -> Path:
        """The local folder or file, fetched with progress bars if need be. Only `parts` of a pipeline get weights."""
        if self.local:
            return Path(self.model)
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Passing(tqdm):
            """The hub leaves its stacked bars on the screen, for the next lines to overwrite. Most take no time."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"leave": False, "delay": 0.3})  # type: ignore[no-untyped-call]
                bars.callback(self.close)

        with ExitStack() as bars, self._hub() as (repo, file):
            return Path(snapshot_download(repo, tqdm_class=Passing, **self._selection(file, parts, code))) / file

    def sizes(self) -> Sizes:
        if self.local:
            root = Path(self.model)
            return Sizes(sum(file.stat().st_size for file in (root, *(f for k in FILES for f in root.rglob(k)))), 0)
        from huggingface_hub import constants, snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        if constants.HF_HUB_OFFLINE:
            return Checkpoint(str(self.download())).sizes()
        disable_progress_bars()
        with self._hub() as (repo, file):
            files = snapshot_download(repo, dry_run=True, **self._selection(file, ("*",), False))
        return Sizes(sum(one.file_size for one in files), sum(one.file_size for one in files if one.will_download))

    def _selection(self, file: str, parts: Sequence[str], code: bool) -> dict[str, Any]:
        wanted, unwanted = [file, f"{file}.json"] if file else FILES + ["*.py"] * code, None
        if file.endswith(".safetensors"):
            wanted = [file]
        elif self._config_path().name == PIPELINE:
            wanted = [kind for kind in FILES if kind != "*.safetensors"] + [f"{p}/*.safetensors" for p in parts]
            unwanted = _COPIES
        return {"revision": self.revision, "allow_patterns": wanted, "ignore_patterns": unwanted}

    def _config_path(self) -> Path:
        if self.local:
            if (root := Path(self.model)).is_file():
                return Path(f"{self.model}.json")
            there = (root / name for name in CONFIGS if (root / name).exists())
            return next((path for path in there if path.stat().st_size > 4), root / "config.json")
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        with self._hub() as (repo, file):
            for name in () if file else CONFIGS:
                with suppress(EntryNotFoundError):
                    if (path := Path(hf_hub_download(repo, name, revision=self.revision))).stat().st_size > 4:
                        return path
            return Path(hf_hub_download(repo, f"{file}.json" if file else "config.json", revision=self.revision))

    @contextmanager
    def _hub(self) -> Iterator[tuple[str, str]]:
        from huggingface_hub.errors import EntryNotFoundError

        parts = self.model.split("/")
        if len(parts) < 2 or parts[0] in ("", ".", ".."):
            message = f"{self.model!r} is not a preset, a file, a folder or a hub id such as owner/name."
            raise SetupError(message + self._hint())
        try:
            yield "/".join(parts[:2]), "/".join(parts[2:])
        except (OSError, ValueError, EntryNotFoundError) as error:
            cause = _CAUSES.get(type(error).__name__) or str(error).strip().partition("\n")[0].rstrip(".")
            message = f"{self.model!r} is not on this disk, and the hub did not give it: {cause}."
            raise SetupError(message + self._hint()) from None

    def _hint(self) -> str:
        from huggingface_hub.constants import HF_HUB_CACHE

        cached = [one.name.removeprefix("models--").replace("--", "/") for one in Path(HF_HUB_CACHE).glob("models--*")]
        cached = [one for one in cached if Path(HF_HUB_CACHE, f"models--{one.replace('/', '--')}", "refs").exists()]
        known = [*WELL_KNOWN, *cached, *map(str, Path(self.model).parent.glob("*"))]
        if self.model in known:
            return ""
        by_name = {one.rpartition("/")[2]: one for one in (*cached, *WELL_KNOWN)}
        near = typos.nearest(self.model, known, 0.75) or by_name.get(typos.nearest(self.model, by_name, 0.75) or "")
        return f" Did you mean `{near}`?" if near else ""
