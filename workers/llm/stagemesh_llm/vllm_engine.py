"""Stock vLLM behind the engine interface. `AsyncLLM` has an event loop of its own, on a thread of its own."""

import asyncio
import os
import shutil
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # a fork would copy the worker's threads and sockets

import msgspec
import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from stagemesh import platforms
from stagemesh.checkpoint import Checkpoint
from stagemesh.errors import EngineDead, RequestError, SetupError
from stagemesh.memory import Budget
from stagemesh.messages import Params
from stagemesh.nn.placement import device_memory
from stagemesh.observe.profiling import Save
from stagemesh.tensors import RECIPES
from stagemesh_llm import vllm_thinker
from stagemesh_llm.engine import Engine, EngineOptions, Sequence, Structure, Token
from stagemesh_llm.vllm_replay import FORCED, Replay
from stagemesh_llm.vllm_tools import VllmStructure, parser_class

_PASSED_ON = (
    "temperature",
    "top_k",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "logprobs",
)


def engine_args(path: Path, options: EngineOptions, budget: Budget | None = None, traces: str = "") -> Any:
    given, planned = options.vllm or {}, dict[str, Any]()
    if budget and budget.cache:
        # With its cache's size given, vLLM does not measure free memory, which the other stages are changing.
        share = budget.total / device_memory(options.own_devices[0].index or 0)
        planned = {"gpu_memory_utilization": share, "kv_cache_memory_bytes": budget.cache, "max_model_len": -1}
    if options.devices is not None:
        if (devices := options.own_devices)[0].type != platforms.current().device:
            raise SetupError(f"option `devices`: vLLM cannot run on {devices[0]} here; set `engine` to native")
        if devices[0].type != "cpu":
            planned["device_ids"] = [device.index or 0 for device in devices]
    if traces:  # until it is started, it costs a few sums in each step
        planned["profiler_config"] = {
            "profiler": "torch", "torch_profiler_dir": traces, "ignore_frontend": True,
            "torch_profiler_with_stack": False, "torch_profiler_dump_cuda_time_total": False,
        }  # fmt: skip
    if (path / RECIPES).exists():
        planned["load_format"] = "dummy"
    arguments = {
        "model": str(path), "dtype": options.dtype, "max_num_seqs": options.slots, "enable_lora": bool(options.lora),
        "enable_prompt_embeds": not (path / "preprocessor_config.json").exists(),
        "generation_config": "vllm",  # the stage applies the checkpoint's defaults, the same on both engines
        "disable_log_stats": True, "use_tqdm_on_load": False, "trust_remote_code": options.trust_remote_code,
        **planned, **given, **vllm_thinker.arguments(path, given),
        "logits_processors": [f"{Replay.__module__}:Replay", *given.get("logits_processors", ())],
    }  # fmt: skip
    if given.get("nnodes", 1) == 1 and given.get("distributed_executor_backend") != "ray":
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # else it listens on the machine's outward address
    try:
        return AsyncEngineArgs(**arguments)
    except (TypeError, ValueError) as error:
        raise SetupError(f"option `vllm`: {error}") from None


class VllmEngine(Engine):
    parameters = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
    takes_raw_media = True

    def __init__(self, path: Path, options: EngineOptions, wake: Callable[[], None], budget: Budget | None) -> None:
        self._traces = tempfile.TemporaryDirectory(prefix="stagemesh-")
        arguments = engine_args(path, options, budget, self._traces.name)
        self._wake, self._parser = wake, options.tool_parser
        self._lora = options.lora and LoRARequest("stage", 1, str(Checkpoint(options.lora).download()))
        self._running: dict[Sequence, Future[None]] = {}
        self._events: deque[tuple[Sequence, Token | Exception]] = deque()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()

        async def start() -> Any:
            return AsyncLLM.from_engine_args(arguments)

        self._llm = asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        self._config, self._states = self._llm.model_config, vllm_thinker.States(self._llm)
        self.context_length, self.vocab_size = self._config.max_model_len, self._config.get_vocab_size()
        if self._parser:
            parser_class(self._parser)

    def close(self) -> None:
        self._llm.shutdown()
        self._loop.call_soon_threadsafe(self._loop.call_later, 1, self._loop.stop)  # once its tasks have unwound
        self._traces.cleanup()

    @contextmanager
    def profile(self) -> Iterator[Save]:
        asyncio.run_coroutine_threadsafe(self._llm.start_profile(), self._loop).result()
        yield lambda folder: [shutil.move(file, folder) for file in Path(self._traces.name).iterdir()]
        asyncio.run_coroutine_threadsafe(self._llm.stop_profile(), self._loop).result()

    def structure(self, params: Params, template: str) -> Structure | None:
        if not params.tools and not params.response_format:
            return None
        return VllmStructure(params, template, self._parser, self._llm.get_tokenizer())

    def submit(self, sequence: Sequence) -> None:
        # A resume prefills the delivered tokens as part of the prompt. A grammar and these penalties would then not
        # count them as output, so in those cases they are decoded again, forced to be what they were.
        params, delivered = sequence.params, list(sequence.output)
        stateful = sequence.structure or params.frequency_penalty or params.presence_penalty
        forced, prefilled = (delivered, []) if stateful or sequence.input.embeds is not None else ([], delivered)
        settings = {
            key: value
            for key, value in msgspec.structs.asdict(params).items()
            if key in _PASSED_ON and value is not None
        }
        key, extra = uuid.uuid4().hex, dict[str, Any]({FORCED: forced} if forced else {})
        if sequence.keeps_prompt or sequence.keeps_tokens:
            extra[vllm_thinker.KEEP] = [key, sequence.keeps_prompt, sequence.keeps_tokens]
        try:
            sampling = SamplingParams(
                **settings, top_p=max(1e-9, 1 if params.top_p is None else params.top_p), seed=sequence.job.seed,
                max_tokens=sequence.max_tokens - len(prefilled), stop_token_ids=list(sequence.end_tokens),
                structured_outputs=sequence.structure and sequence.structure.grammar,
                min_tokens=max(0, (params.min_tokens or 0) - len(prefilled)),
                ignore_eos=bool(params.ignore_eos) or not sequence.end_tokens,
                skip_reading_prefix_cache=sequence.keeps_prompt or None,
                extra_args=extra or None, detokenize=False, output_kind=RequestOutputKind.DELTA,
            )  # fmt: skip
        except (ValueError, VLLMValidationError) as error:
            raise RequestError(str(error)) from None
        generation = self._generate(
            key, sequence, self._prompt(sequence, prefilled), sampling, len(prefilled), len(forced)
        )
        self._running[sequence] = asyncio.run_coroutine_threadsafe(generation, self._loop)

    def _prompt(self, sequence: Sequence, prefilled: list[int]) -> dict[str, Any]:
        given = sequence.input
        if given.embeds is not None:
            if not self._config.enable_prompt_embeds:
                raise RequestError("This stage's vLLM engine does not have `enable_prompt_embeds`.", "prompt_embeds")
            return {"prompt_embeds": torch.tensor(given.embeds, dtype=self._config.dtype)}
        tokens = {"prompt_token_ids": given.ids + prefilled, **given.media}
        if not given.recording:
            return tokens
        audio = {"audio": (given.recording.samples.copy(), given.recording.rate)}
        return {"encoder_prompt": {"prompt": "", "multi_modal_data": audio}, "decoder_prompt": tokens}

    async def _generate(
        self, key: str, sequence: Sequence, prompt: dict[str, Any], sampling: Any, prefilled: int, forced: int
    ) -> None:
        outcome: Exception = RuntimeError("vLLM ended the sequence early")  # not seen if it has ended by our count
        position = -1  # of the token from whose state the next is chosen
        self._states.expect(key)
        try:
            async for result in self._llm.generate(prompt, sampling, key, lora_request=self._lora):
                if position < 0:
                    ids = result.prompt_token_ids or sequence.input.ids
                    sequence.prompt_tokens, position = sequence.prompt_tokens or len(ids) - prefilled, len(ids) - 1
                    if sequence.keeps_prompt:
                        sequence.prompted = await self._states.prompt(key, list(ids))
                (output,) = result.outputs
                for i, token in enumerate(output.token_ids):
                    state = await self._states.token(key, position) if sequence.keeps_tokens else None
                    position += 1
                    if (forced := forced - 1) < 0:
                        logprobs = output.logprobs and _pairs(token, output.logprobs[i], sampling.logprobs)
                        self._events.append((sequence, Token(token, logprobs, state)))
                self._wake()
        except (ValueError, VLLMValidationError) as error:
            blamed = ("tools" if sequence.params.tools else "response_format") if sequence.structure else None
            outcome = RequestError(str(error), blamed)
        except Exception as error:
            outcome = error
        finally:
            self._states.forget(key)
        self._events.append((sequence, outcome))
        self._wake()

    def abort(self, sequence: Sequence) -> None:
        if generation := self._running.pop(sequence, None):
            generation.cancel()

    def step(self) -> bool:
        if self._llm.errored:
            raise EngineDead("vLLM's engine process has died")
        while self._events:
            sequence, event = self._events.popleft()
            if sequence in self._running and not sequence.job.ended:
                with sequence.job.guard():
                    if isinstance(event, Exception):
                        raise EngineDead("vLLM's engine process has died") if self._llm.errored else event
                    sequence.output.append(event.id)
                    if self.finish_reason(sequence):
                        self.abort(sequence)
                    sequence.on_token(event)
        return False


def _pairs(token: int, logprobs: dict[int, Any], count: int) -> list[tuple[int, float]]:
    ranked = sorted(((other, entry.logprob) for other, entry in logprobs.items()), key=lambda pair: -pair[1])
    return [(token, logprobs[token].logprob), *ranked[:count]]
