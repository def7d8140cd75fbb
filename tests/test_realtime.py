"""/v1/realtime through OpenAI's SDK, whose own models check each event, and /v1/audio/speech/stream."""

import base64
import json
import random
import signal
import time
import warnings
from contextlib import contextmanager

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.realtime import RealtimeServerEvent
from stagemesh_test_plugin.toys import tone
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from harness import audio_file, image_file, pcm, same_sound, toy, until, write_pipeline
from painting import photo
from stagemesh_gateway.realtime.events import Detection, Format
from stagemesh_gateway.realtime.hearing import Ear, Recording

slow = pytest.mark.slow
EVENTS = pydantic.TypeAdapter(RealtimeServerEvent)
SECOND = bytes(48000)
BY_HAND = {"input": {"turn_detection": None}}


class Line:
    def __init__(self, connection):
        self.connection, self.seen = connection, []

    def send(self, kind, **fields):
        self.connection.send({"type": kind, **fields})

    def wait(self, kind):
        """The events up to and with the next of that kind."""
        start = len(self.seen)
        while len(self.seen) == start or self.seen[-1].type != kind:
            self.seen.append(event := EVENTS.validate_json(self.connection.recv_bytes()))
            assert event.type != "error" or kind == "error", event
        return self.seen[start:]

    def ask(self, kind, answer, **fields):
        self.send(kind, **fields)
        return self.wait(answer)[-1]

    def update(self, **fields):
        return self.ask("session.update", "session.updated", session={"type": "realtime", **fields}).session

    def write(self, text, role="user", **fields):
        content = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        item = {"type": "message", "role": role, "content": [content]}
        return self.ask("conversation.item.create", "conversation.item.done", item=item, **fields).item

    def speak(self, data, piece=4800):
        for start in range(0, len(data), piece):
            self.send("input_audio_buffer.append", audio=base64.b64encode(data[start : start + piece]).decode())

    def answer(self, **fields):
        return self.ask("response.create", "response.done", response=fields).response

    def shown(self, **fields):
        return self.answer(conversation="none", **fields).output[0].content[0].text


@contextmanager
def call(gateway, model, **session):
    with gateway.client.realtime.connect(model=model) as connection:
        (line := Line(connection)).wait("session.created")
        if session:
            line.update(**session)
        yield line


def sound_of(events):
    return b"".join(base64.b64decode(one.delta) for one in events if one.type == "response.output_audio.delta")


def voice(seconds, level=0.2, seed=0):
    """A vowel whose loudness and pitch move as a voice's do."""
    t = np.arange(int(24000 * seconds)) / 24000
    phase = 2 * np.pi * np.cumsum(130 + seed + 20 * np.sin(5 * t)) / 24000
    wave = sum(np.sin(k * phase) / k for k in range(1, 20)) * (0.6 + 0.4 * np.sin(25 * t))
    return (wave * level * 16384).astype("<i2").tobytes()


def turns(data, cuts=(), format=None, **fields):
    ear, found = Ear(format or Format()), []
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        for change in ear.append(data[start:end], Detection(**fields)):
            if change == "stopped":
                found.append((ear.start_ms, ear.now_ms, ear.take().data))
    return found, ear


@settings(max_examples=30)
@given(st.lists(st.tuples(st.floats(0.2, 1), st.floats(0.7, 1.5)), max_size=3), st.lists(st.floats(0, 1), max_size=9))
def test_turns_do_not_depend_on_how_the_audio_is_cut(spans, shares):
    data = SECOND + b"".join(voice(length) + bytes(2 * int(24000 * gap)) for length, gap in spans)
    found, ear = turns(data, sorted(int(share * len(data)) for share in shares))
    assert found == turns(data)[0] and len(found) == len(spans) and ear.size < 48 * 420
    assert all(sound == data[48 * start : 48 * end] for start, end, sound in found)
    assert not spans or (found[0][0] == 700 and abs(found[0][1] - 1500 - 1000 * spans[0][0]) < 20)


def test_noise_and_clicks_are_not_speech_and_a_higher_threshold_needs_a_louder_voice():
    rng = np.random.default_rng(0)
    hiss = rng.normal(0, 600, 24000 * 4)
    hum = 3000 * np.sin(2 * np.pi * 120 * np.arange(24000 * 4) / 24000)
    clicks = np.tile(np.concatenate([rng.normal(0, 9000, 480), np.zeros(11520)]), 8)
    for noise in (hiss, hum, clicks):
        found, ear = turns(noise.astype("<i2").tobytes())
        assert not found and not ear.speaking
    spoken = pcm(SECOND + voice(1) + 2 * SECOND)
    ((start, end, _),) = turns((spoken + hiss / 3).astype("<i2").tobytes())[0]
    assert abs(start - 700) <= 30 and abs(end - 2500) <= 50
    soft = SECOND + voice(1, 0.05) + SECOND
    assert turns(soft)[0] and not turns(soft, threshold=0.9)[0]


@pytest.mark.parametrize(("kind", "codec"), [("pcmu", "mulaw"), ("pcma", "alaw")])
def test_telephone_audio(kind, codec):
    spoken, format = pcm(SECOND + voice(1) + SECOND), Format(type=f"audio/{kind}")
    data = audio_file(spoken, codec, f"pcm_{codec}", out_rate=8000)
    assert [turn[0] for turn in turns(data, format=format)[0]] == [pytest.approx(700, abs=10)]
    assert np.corrcoef(Recording(data, format).audio(24000).samples[:70000], spoken[:70000])[0, 1] > 0.99


@slow
def test_a_spoken_question_gets_a_spoken_answer(showroom, question):
    heard = {"input": {"transcription": {"model": "whisper-1"}}}
    with call(showroom, "demo", audio=heard, max_output_tokens=24) as line:
        line.speak(SECOND + question + SECOND)
        events = line.wait("response.done")
    kinds = [kind.removeprefix("input_audio_buffer.") for kind in dict.fromkeys(event.type for event in events)]
    assert kinds[:3] == ["speech_started", "speech_stopped", "committed"] and len({e.item_id for e in events[:3]}) == 1
    assert (
        kinds.index("response.output_item.added")
        < kinds.index("response.output_audio.delta")
        < kinds.index("response.output_audio.done")
    )
    assert 650 <= events[0].audio_start_ms <= 850
    assert "France" in next(event.transcript for event in events if event.type.endswith("transcription.completed"))
    transcript = "".join(event.delta for event in events if event.type == "response.output_audio_transcript.delta")
    assert "Paris" in transcript == events[-1].response.output[0].content[0].transcript
    assert (
        "Paris"
        in showroom.client.audio.transcriptions.create(model="demo", file=audio_file(pcm(sound_of(events)))).text
    )
    assert events[-1].response.usage.output_tokens > 3


@slow
def test_an_omni_model_hears_for_itself(showroom, question):
    with call(showroom, "qwen3-omni", max_output_tokens=3, audio=BY_HAND | {"output": {"voice": "ethan"}}) as line:
        line.speak(question)
        line.ask("input_audio_buffer.commit", "conversation.item.done")
        response = line.answer()
    assert response.status_details.reason == "max_output_tokens" and pcm(sound_of(line.seen)).std() > 100
    assert response.usage.input_tokens > 13 * len(question) / 48000


@slow
def test_speech_interrupts_a_reply_and_stops_its_stages(showroom):
    with call(showroom, "talking", max_output_tokens=10**6) as line:
        line.write("hi")
        line.send("response.create")
        line.wait("response.output_audio.delta")
        busy = line.ask("response.create", "error", event_id="again").error
        assert (busy.code, busy.event_id) == ("conversation_already_has_active_response", "again")
        line.speak(SECOND[:9600] + voice(0.1))  # that much of it is enough
        line.wait("input_audio_buffer.speech_started")
        *rest, done = line.wait("response.done")
        assert not sound_of(rest) and done.response.status_details.reason == "turn_detected"
        until(showroom.idle, 20)
        (item,) = done.response.output
        sent, said = pcm(sound_of(line.seen)), item.content[0].transcript.split()
        assert item.status == "incomplete"
        assert np.abs(sent - 32768 * np.concatenate([tone(word) for word in said])[: len(sent)]).max() <= 1

        line.update(max_output_tokens=100, audio={"input": {"turn_detection": {"interrupt_response": False}}})
        line.speak(voice(0.3) + SECOND + voice(0.3))
        (item,) = line.wait("response.done")[-1].response.output
        cut = {"item_id": item.id, "content_index": 0}
        assert item.status == "completed"
        assert "only 1000 ms" in line.ask("conversation.item.truncate", "error", audio_end_ms=2000, **cut).error.message
        line.ask("conversation.item.truncate", "conversation.item.truncated", audio_end_ms=500, **cut)
        (kept,) = line.ask("conversation.item.retrieve", "conversation.item.retrieved", item_id=item.id).item.content
        assert len(base64.b64decode(kept.audio)) == 24000 and 45 < len(kept.transcript.split()) < 55


@pytest.mark.timed
def test_barge_in_silences_the_reply_within_200_ms(showroom, question):
    onset, delays = int(np.argmax(np.abs(pcm(question)) > 330)) * 2, []
    for _ in range(10):
        with call(showroom, "demo") as line:
            line.write("Tell me a very long story.")
            line.send("response.create")
            line.wait("response.output_audio.delta")
            data, socket, began = SECOND[:9600] + question[onset:], line.connection._connection, time.monotonic()
            for start in range(0, 48000, 960):  # 20 ms at a time, each once it would have been recorded
                try:
                    due, event = began + (start + 960) / 48000, {}
                    while event.get("type") != "response.done":
                        event = json.loads(socket.recv(max(0, due - time.monotonic())))
                except TimeoutError:
                    line.speak(data[start : start + 960])
                else:
                    break
            if event.get("response", {}).get("status") != "completed":  # a story may be over in a few words
                delays.append(time.monotonic() - began - 0.2)
    print(f"from the first sound of speech to the reply's end: {sorted(round(1000 * one) for one in delays)} ms")
    assert len(delays) > 5 and min(delays) > 0 and max(delays) < 0.2


@slow
def test_the_model_is_shown_the_conversation_as_it_was_edited(showroom):
    with call(showroom, "mirror", instructions="be brief", audio=BY_HAND) as line:
        first, second = line.write("a"), line.write("b", "assistant")
        line.write("c", previous_item_id=first.id)
        line.speak(voice(0.5), piece=333)  # which cuts samples in two
        assert line.ask("input_audio_buffer.commit", "input_audio_buffer.committed").previous_item_id == second.id
        assert line.shown() == "system:be brief | user:a\nc | assistant:b | user:<0.5s>"
        line.ask("conversation.item.delete", "conversation.item.deleted", item_id=first.id)
        url = f"data:image/png;base64,{base64.b64encode(image_file(photo())).decode()}"
        picture = {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": url}]}
        assert (
            line.shown(input=[{"type": "item_reference", "id": second.id}, picture], instructions="")
            == "assistant:b | user:<64px>"
        )
        assert line.shown() == "system:be brief | user:c | assistant:b | user:<0.5s>"


@slow
def test_tool_calls(showroom):
    with call(showroom, "mirror", tools=[{"type": "function", "name": name} for name in "fg"]) as line:
        line.write("go")
        calls = line.answer().output
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [("f", {"a": 0}), ("g", {"a": 1})]
        assert [one.call_id for one in line.seen if one.type.endswith("arguments.done")] == ["call_0", "call_1"]
        result = {"type": "function_call_output", "call_id": "call_7", "output": "7"}
        assert line.ask("conversation.item.create", "error", item=result).error.param == "item.call_id"
        line.ask("conversation.item.create", "conversation.item.done", item=result | {"call_id": "call_0"})
        assert line.shown() == 'user:go | assistant:f{"a": 0}g{"a": 1} | tool:7'


@slow
def test_a_long_conversation_loses_its_oldest_turns(showroom):
    with call(showroom, "mirror", truncation="disabled") as line:
        line.write("rules", "system")
        for i in range(61):
            line.write(str(i), "assistant" if i % 2 else "user")
        assert line.answer().status_details.error.code == "context_length_exceeded"
        line.update(truncation="auto")
        first, second, *_, last = line.shown().split(" | ")
        assert (first, last) == ("system:rules", "user:60") and second.startswith("user:") and int(second[5:]) > 20
        for _ in range(1000):
            line.send("conversation.item.create", item={"type": "function_call", "name": "f", "arguments": ""})
            line.wait("conversation.item.done")
        assert sum(event.type == "conversation.item.deleted" for event in line.seen) >= 61


@slow
def test_a_transcription_session_in_telephone_audio(showroom, question):
    with showroom.client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        (line := Line(connection)).wait("session.created")
        line.update(type="transcription", audio={"input": {"format": {"type": "audio/pcmu"}}})
        line.speak(audio_file(pcm(SECOND + question + SECOND), "mulaw", "pcm_mulaw", out_rate=8000), 160)
        assert "France" in line.wait("conversation.item.input_audio_transcription.completed")[-1].transcript
    with call(showroom, "talking", audio={"output": {"format": {"type": "audio/pcma"}}}, instructions="hi") as line:
        assert line.answer(max_output_tokens=50).status == "completed" and len(sound_of(line.seen)) == 4000


@slow
def test_a_wrong_event_is_named_and_the_session_goes_on(showroom):
    def session(**fields):
        return {"type": "session.update", "session": fields}

    with call(showroom, "demo", instructions="Be brief.") as line:
        for event, message in [
            ({"type": "respons.create"}, "Did you mean `response.create`"),
            (session(instruction="x"), "Did you mean `instructions`"),
            (session(model="other"), "?model="),
            (session(instructions="lost", tools=[{"name": "f"}]), "does not support `tools`"),
            (session(audio={"output": {"voice": "nobody"}}), "Unknown voice"),
            (session(audio={"input": {"noise_reduction": {"type": "far_field"}}}), "noise_reduction"),
            (session(audio=3), "session.audio"),
            ({"type": "input_audio_buffer.append", "audio": "%%"}, "base64"),
            ({"type": "input_audio_buffer.commit"}, "less than 100 ms"),
            ({"type": "response.cancel"}, "No response"),
            ({"type": "conversation.item.delete", "item_id": "x"}, "no item 'x'"),
            ({"type": "conversation.item.create", "item": {"type": "message"}}, "content, role"),
            ("[", "not valid JSON"),
        ]:
            line.connection.send_raw(event if isinstance(event, str) else json.dumps(event))
            assert message in line.wait("error")[-1].error.message
        updated = line.update(audio={"input": {"turn_detection": {"type": "semantic_vad", "eagerness": "low"}}})
        assert (updated.instructions, updated.audio.input.turn_detection.type) == ("Be brief.", "server_vad")


def any_event(rng, seen):
    item = rng.choice([event.item.id for event in seen if event.type == "conversation.item.added"][-4:] or ["none"])
    sound = rng.choice([voice(0.2), SECOND[:30000], b"a"])
    text = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    audio = {
        "input": {"turn_detection": rng.choice([None, {}]), "format": {"type": rng.choice(["audio/pcm", "audio/pcmu"])}}
    }
    own = {"conversation": rng.choice(["auto", "none"]), "output_modalities": [rng.choice(["text", "audio"])]}
    kind, fields = rng.choice([
        *[("input_audio_buffer.append", {"audio": base64.b64encode(sound).decode()})] * 3,
        *[("response.create", {"response": own})] * 2,
        ("input_audio_buffer.commit", {}), ("input_audio_buffer.clear", {}), ("response.cancel", {}),
        ("session.update", {"session": {"audio": audio, "max_output_tokens": rng.choice([1, 30])}}),
        ("conversation.item.create", {"item": text, "previous_item_id": rng.choice([None, "root", item])}),
        ("conversation.item.truncate", {"item_id": item, "audio_end_ms": rng.choice([0, 15])}),
        ("conversation.item.delete", {"item_id": item}), ("conversation.item.retrieve", {"item_id": item}),
    ])  # fmt: skip
    return {"type": kind, **fields}


@slow
def test_in_any_order_of_events_each_response_ends_once_and_then_says_nothing(cluster):
    cluster.broker()
    gateway = cluster.gateway()
    stages = {"words": toy("senses", output="text", delay=0.001), "tone": toy("tone", ["words"], "audio")}
    cluster.worker(write_pipeline(cluster.folder, "m", **stages), "words,tone")
    until(gateway.answers)
    for rng in map(random.Random, range(8)):
        with call(gateway, "m", instructions="hi") as line:

            def catch_up():
                line.send("mark", event_id="mark")
                while line.wait("error")[-1].error.event_id != "mark":
                    pass
                return [sum(event.type == f"response.{kind}" for event in line.seen) for kind in ("created", "done")]

            for _ in range(150):
                line.connection.send(any_event(rng, line.seen))
                time.sleep(rng.choice([0, 0, 0.01]))
                catch_up()
            until(lambda: len(set(catch_up())) == 1, 30)
        running = set()
        for event in line.seen:
            if event.type == "error":
                assert event.error.type != "server_error"
            elif event.type == "response.created":
                running.add(event.response.id)
            elif event.type == "response.done":
                running.remove(event.response.id)
                assert event.response.status != "failed", event.response.status_details
            elif event.type.startswith("response."):
                assert event.response_id in running
    until(gateway.idle, 20)


def socket_at(gateway, path, **options):
    with warnings.catch_warnings(action="ignore"):
        return connect(gateway.url.replace("http", "ws") + path, max_size=None, **options)


@slow
def test_who_gets_in(showroom):
    for gateway, path, options, status in [
        (showroom.keyed, "/v1/realtime", {}, 401),
        (showroom.keyed, "/v1/audio/speech/stream", {"subprotocols": ["openai-insecure-api-key.wrong"]}, 401),
        (showroom, "/v1/realtime", {"origin": "https://example.com"}, 403),
        (showroom.keyed, "/health", {}, 404),
    ]:
        with pytest.raises(InvalidStatus, match=str(status)):
            socket_at(gateway, path, **options)
    offered = ["realtime", "openai-insecure-api-key.sesame"]
    with socket_at(showroom.keyed, "/v1/realtime?model=mirrow", subprotocols=offered) as socket:
        assert (
            socket.subprotocol == "realtime"
            and "Did you mean `mirror`" in json.loads(socket.recv())["error"]["message"]
        )
    with socket_at(showroom, "/v1/realtime?model=mirror") as socket, pytest.raises(ConnectionClosed):
        socket.send(" " * (17 << 20))
        while True:
            socket.recv(30)


@slow
def test_a_reply_outlives_its_worker_and_its_gateways_sigterm(cluster):
    cluster.broker()
    gateway = cluster.gateway()
    file = write_pipeline(
        cluster.folder, "m", words=toy("words", output="text", delay=0.01), tone=toy("tone", ["words"], "audio")
    )
    for stages in ("words", "words", "tone"):
        cluster.worker(file, stages)
    until(lambda: len(gateway.workers()) == 3)
    with call(gateway, "m", instructions="hi", max_output_tokens=200) as line:
        line.send("response.create")
        line.wait("response.output_audio.delta")
        gateway.signal_active("words")
        gateway.process.send_signal(signal.SIGTERM)
        said = line.wait("response.done")[-1].response.output[0].content[0].transcript.split()
        with pytest.raises(ConnectionClosed, match="1012"):
            line.wait("more")
    assert [word.partition("-")[0] for word in said] == [f"w{i}" for i in range(200)]
    assert np.abs(pcm(sound_of(line.seen)) - 32768 * np.concatenate(list(map(tone, said)))).max() <= 1
    gateway.process.wait(20)


@slow
def test_text_that_arrives_word_by_word_is_spoken_before_its_end(showroom):
    def read(last):
        events, sound = [], b""
        while not events or events[-1]["type"] != last:
            message = socket.recv(60)
            sound += message if isinstance(message, bytes) else b""
            events += [] if isinstance(message, bytes) else [json.loads(message)]
        return events, sound

    def send(kind, **fields):
        socket.send(json.dumps({"type": kind, **fields}))

    with socket_at(showroom, "/v1/audio/speech/stream") as socket:
        send("input.text", text="early")
        assert "session.config" in read("error")[0][0]["message"]
        send("session.config", model="demo", voice="nobody")
        assert "Unknown voice" in read("error")[0][0]["message"]
        send("session.config", model="demo", stream_audio=True, seed=1)
        for word in ("Good ", "morning, ", "Dr. ", "Lee. ", "How "):
            send("input.text", text=word)
        (start, done), sound = read("audio.done")
        assert (start["sentence_text"], done["total_bytes"]) == ("Good morning, Dr. Lee.", len(sound))
        whole = {"model": "demo", "voice": "alloy", "response_format": "pcm", "extra_body": {"seed": 1}}
        assert same_sound(sound, showroom.client.audio.speech.create(input=start["sentence_text"], **whole).content)
        send("input.text", text="are you? ...")
        send("input.done")
        events, _ = read("session.done")
        assert (events[0]["sentence_text"], events[-1]["total_sentences"]) == ("How are you?", 2)
        send("session.config", model="demo", split_granularity="none", response_format="flac")
        send("input.text", text="One. Two.")
        send("session.close")  # which loses nothing that was sent
        events, sound = read("session.done")
        assert (events[0]["utterance_index"], events[-1]["total_sentences"], sound[:4]) == (1, 1, b"fLaC")
        with pytest.raises(ConnectionClosed, match="1000"):
            socket.recv(30)
