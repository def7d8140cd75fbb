"""The words of a caller's recordings: for the client to show, or for a model that only reads."""

import asyncio
from collections.abc import Awaitable, Callable

from stagemesh.errors import RequestError
from stagemesh.graph import Model, Plan, Work
from stagemesh.messages import Transcript
from stagemesh_gateway import budget
from stagemesh_gateway.guard import error_body
from stagemesh_gateway.realtime.events import Config, Transcription
from stagemesh_gateway.realtime.hearing import Recording
from stagemesh_gateway.realtime.items import Item
from stagemesh_gateway.realtime.response import hearing_rate
from stagemesh_gateway.served import Served
from stagemesh_gateway.sockets import Talk

AT_ONCE, MOST_BEHIND = 4, 16  # recordings of one session


def choose(served: Served, config: Config) -> tuple[Model, Plan] | None:
    """None if nobody needs the words. One of OpenAI's names stands for whichever served model can do it."""
    own, asked = served.model(config.model), config.audio.input.transcription
    if not asked and ("transcription" not in own.tasks or hearing_rate(own)):
        return None
    asked = asked or Transcription()
    if asked.model and (asked.model in served.models() or not asked.model.startswith(("whisper-1", "gpt-"))):
        model = served.model(asked.model)
    elif able := [one for one in (own, *served.models().values()) if "transcription" in one.tasks]:
        model = able[0]
    else:
        raise RequestError(
            "No served model transcribes. Serve a Whisper model too.", "session.audio.input.transcription"
        )
    params = {key: value for key, value in asked.params().items() if value}
    return model, model.plan("transcription", {"audio"}, ["transcript"], params)


class Transcriber:
    def __init__(self, talk: Talk, tell: Callable[..., Awaitable[None]]) -> None:
        self._talk, self._tell, self._room = talk, tell, asyncio.Semaphore(AT_ONCE)
        self._early: asyncio.Task[str] | None = None
        self._pending: set[asyncio.Task[str]] = set()

    async def catch_up(self) -> None:
        """A client that sends faster than is heard is made to wait, so that its recordings do not pile up here."""
        while len(self._pending) > MOST_BEHIND:
            await asyncio.wait(self._pending, return_when=asyncio.FIRST_COMPLETED)

    def guess(self, config: Config, recording: Recording | None) -> None:
        """Starts on a turn that is probably over, while its silence is waited out. None says that it was not."""
        if self._early:
            self._early.cancel()
        self._early = self._start(config, recording) if recording else None

    def attach(self, config: Config, item: Item, index: int, as_guessed: bool = False) -> None:
        early, self._early = (self._early, None) if as_guessed else (None, self._early)
        if task := early or self._start(config, item.sounds[index]):
            item.words[index] = task
            self._talk.spawn(self._report(item, index, bool(config.audio.input.transcription)))

    def _start(self, config: Config, recording: Recording) -> asyncio.Task[str] | None:
        if not (chosen := choose(self._talk.mesh, config)):
            return None
        self._pending.add(task := self._talk.spawn(self._transcribe(*chosen, recording)))
        task.add_done_callback(self._pending.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # a guess may fail unheard
        return task

    async def _transcribe(self, model: Model, plan: Plan, recording: Recording) -> str:
        async with self._room, self._talk.request() as scope:
            audio = await budget.decode(recording.audio, model.sample_rate)
            events = await self._talk.mesh.call(scope, Work.of(model, "transcription", plan, [audio], 0))
            windows = [one async for _, _, chunks in events for one in chunks or () if isinstance(one, Transcript)]
        return "".join(window.text for window in windows).strip()

    async def _report(self, item: Item, index: int, wanted: bool) -> None:
        kind, place = "conversation.item.input_audio_transcription", {"item_id": item.id, "content_index": index}
        try:
            text = item.shown["content"][index]["transcript"] = await item.words[index]
        except RequestError as error:
            item.shown["content"][index]["transcript"] = ""  # it fails the response that waits for it, but no later one
            return await self._tell(f"{kind}.failed", **place, **error_body(error))
        if wanted:
            await self._tell(f"{kind}.delta", **place, delta=text)
            usage = {"type": "duration", "seconds": item.sounds[index].seconds}
            await self._tell(f"{kind}.completed", **place, transcript=text, usage=usage)
        return None
