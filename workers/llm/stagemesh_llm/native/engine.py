"""Loads a checkpoint, and runs the loop: schedule, forward, sample."""

from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from stagemesh.errors import RequestError, SetupError
from stagemesh.settings import MB
from stagemesh_llm.engine import Engine, EngineOptions, NativeOptions, Sequence
from stagemesh_llm.native import causal
from stagemesh_llm.native.linear import Placement
from stagemesh_llm.native.model import Model, Running
from stagemesh_llm.native.sampler import sample
from stagemesh_llm.native.scheduler import PAGE, Scheduler
from stagemesh_llm.native.whisper import Whisper


def _load(path: Path, options: EngineOptions, native: NativeOptions, device: torch.device) -> tuple[Model, int]:
    config = transformers.AutoConfig.from_pretrained(path)
    auto = torch.float32 if device.type == "cpu" else config.dtype or torch.float32
    place = Placement(device, auto if options.dtype == "auto" else getattr(torch, options.dtype))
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
        trust_remote_code=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise SetupError(f"{path} lacks these weights: {', '.join(sorted(report['missing_keys'])[:8])}")
    model: Model
    if config.model_type == "whisper":
        model = Whisper(source, path, native.cache_mb * MB, place)
    elif paged:
        model = causal.PagedCausal(source, native.cache_mb * MB, place)
    else:
        model = causal.PlainCausal(source, options.slots, place)
    return model, config.get_text_config().vocab_size


class NativeEngine(Engine):
    def __init__(self, path: Path, options: EngineOptions, cores: Callable[[], int]) -> None:
        native = options.native or NativeOptions()
        device = torch.device(native.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        self._cores, self._most_threads = cores, native.threads or torch.get_num_threads()
        with torch.inference_mode():
            self._model, self.vocab_size = _load(path, options, native, device)
        self.context_length = min(self._model.context_length, self._model.pages * PAGE)
        budget = native.prefill_tokens or (256 if device.type == "cpu" else 4096)
        self._scheduler = Scheduler[Running](self._model.pages, budget)
        self._slots: dict[Sequence, Running] = {}

    def submit(self, sequence: Sequence) -> None:
        prompt = sequence.input
        ids, sequence.prompt_tokens = prompt.ids + sequence.output, len(prompt.ids)
        encodes = bool(prompt.media or (prompt.recording and prompt.recording.encoded is None))
        self._slots[sequence] = Running(len(ids), encodes, sequence=sequence, ids=ids)
        self._scheduler.add(self._slots[sequence])

    def abort(self, sequence: Sequence) -> None:
        if slot := self._slots.pop(sequence, None):
            self._scheduler.remove(slot)

    @torch.inference_mode()
    def step(self) -> bool:
        if (threads := min(self._cores(), self._most_threads)) != torch.get_num_threads():
            torch.set_num_threads(threads)
        spans, fresh_pages = self._scheduler.next()
        self._model.clear(fresh_pages)
        for span in spans:
            if not span.start:
                with span.slot.sequence.job.guard():
                    self._model.prepare(span.slot)
        if spans := [span for span in spans if not span.slot.sequence.job.ended]:
            logits = self._model.forward(spans)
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
                sequence.on_token(token)
