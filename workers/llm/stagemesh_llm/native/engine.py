"""Loads a checkpoint, and runs the loop: schedule, forward, sample."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from stagemesh.errors import RequestError, SetupError
from stagemesh.memory import Budget
from stagemesh.nn import graphs
from stagemesh.nn.decoder import Shape
from stagemesh.nn.placement import Placement, thread_sharer
from stagemesh_llm.engine import Engine, EngineOptions, NativeOptions, Sequence
from stagemesh_llm.native import causal, omni
from stagemesh_llm.native.attention import cache_size
from stagemesh_llm.native.model import CacheSize, DecoderModel, Model, Running
from stagemesh_llm.native.sampler import sample
from stagemesh_llm.native.scheduler import PAGE, Scheduler
from stagemesh_llm.native.whisper import Whisper


def _load(path: Path, options: EngineOptions, native: NativeOptions, budget: Budget | None) -> tuple[Model, int]:
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=options.trust_remote_code)
    place = Placement.choose(options.own_devices[0], options.dtype, config.dtype or torch.float32)

    def size(shape: Shape) -> int:
        return cache_size(shape, place, options.slots, native.cache_mb, budget)

    return _build(path, config, options, size, place), config.get_text_config().vocab_size


def _build(path: Path, config: Any, options: EngineOptions, size: CacheSize, place: Placement) -> Model:
    if config.model_type in omni.THINKERS:
        return omni.OmniThinker(path, config, size, place)
    loader = transformers.AutoModelForCausalLM
    if config.model_type == "whisper":
        loader = transformers.AutoModelForSpeechSeq2Seq
    elif "vision_config" in config.sub_configs:
        loader = transformers.AutoModelForImageTextToText
    paged = causal.is_paged(config)
    transformers.logging.disable_progress_bar()
    # Our decoder converts layer by layer, so its source can stay mapped from the file in the stored type.
    source, report = loader.from_pretrained(
        path,
        dtype="auto" if paged else place.dtype,
        use_safetensors=True,
        trust_remote_code=options.trust_remote_code,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise SetupError(f"{path} lacks these weights: {', '.join(sorted(report['missing_keys'])[:8])}")
    if config.model_type == "whisper":
        return Whisper(source, path, size, place)
    return causal.PagedCausal(source, size, place) if paged else causal.PlainCausal(source, options.slots, place)


class NativeEngine(Engine):
    def __init__(
        self, path: Path, options: EngineOptions, cores: Callable[[], int], budget: Budget | None = None,
        load: Callable[[Path, EngineOptions, NativeOptions, Budget | None], tuple[Model, int]] = _load,
    ) -> None:  # fmt: skip
        """`load` gives the model, and the size of its vocabulary."""
        native = options.native or NativeOptions()
        self._share_cores = thread_sharer(cores, native.threads)
        with torch.inference_mode():
            self._model, self.vocab_size = load(path, options, native, budget)
            wanted = graphs.wanted(native.graphs, Placement(options.own_devices[0], torch.float32))
            if wanted and isinstance(self._model, DecoderModel) and len(options.own_devices) == 1:
                self._model.record(options.slots)
            elif native.graphs:
                raise SetupError("option `native.graphs`: this model cannot be recorded")
        self.context_length = min(self._model.context_length, self._model.pages * PAGE)
        prefill = native.prefill_tokens or (256 if options.own_devices[0].type == "cpu" else 4096)
        self._shares = isinstance(self._model, DecoderModel) and native.prefix_tokens > 0
        self._scheduler = Scheduler[Running](self._model.pages, prefill, native.prefix_tokens // PAGE)
        self._slots: dict[Sequence, Running] = {}

    @property
    def cache_pages(self) -> int:
        return self._model.pages - len(self._scheduler.free) - len(self._scheduler.idle)

    def submit(self, sequence: Sequence) -> None:
        prompt = sequence.input
        ids, sequence.prompt_tokens = prompt.ids + sequence.output, len(prompt.ids)
        encodes = bool(prompt.media or (prompt.recording and prompt.recording.encoded is None))
        self._slots[sequence] = slot = Running(len(ids), encodes, sequence=sequence, ids=ids)
        if self._shares and not (prompt.media or prompt.embeds is not None or sequence.keeps_prompt):
            slot.text = ids
            self._model.prepare(slot)  # its first span may start anywhere
        self._scheduler.add(slot)

    def abort(self, sequence: Sequence) -> None:
        if slot := self._slots.pop(sequence, None):
            self._scheduler.remove(slot)

    @torch.inference_mode()
    def step(self) -> bool:
        self._share_cores()
        spans, fresh_pages = self._scheduler.next()
        self._model.clear(fresh_pages)
        for span in spans:
            if not span.start:
                with span.slot.sequence.job.guard():
                    self._model.prepare(span.slot)
        if spans := [span for span in spans if not span.slot.sequence.job.ended]:
            logits = self._model.forward(spans)
            self._scheduler.share(spans)
            if done := [span.slot for span in spans if span.end == span.slot.length]:
                self._emit(done, logits)
        return bool(self._slots)

    def _emit(self, slots: list[Running], logits: torch.Tensor) -> None:
        broken = logits[:, 0].isnan().tolist()
        if any(broken):  # the sampler would fail for the whole batch
            logits = logits.nan_to_num(0, 0, 0)
        for slot, token, nan in zip(slots, sample(logits, [slot.sequence for slot in slots]), broken, strict=True):
            sequence = slot.sequence
            with sequence.job.guard():
                if nan:
                    raise RequestError("The model overflowed on this input, and gave NaN.", status=500)
                slot.ids.append(token.id)
                slot.length += 1
                sequence.output.append(token.id)
                if self.finish_reason(sequence):
                    self.abort(sequence)
                state = None if slot.last_state is None else slot.last_state.float().cpu().numpy()
                sequence.on_token(token._replace(state=state))
