"""Small inputs that unpack to a great deal. Each is refused by a gateway whose memory and CPU time are capped."""

import base64
import gzip
import io
import resource
import socket
import struct
import zipfile
import zlib

import av
import httpx
import numpy as np
import psutil
import pytest

from harness import audio_file, audio_part, toy, url_part, user, write_pipeline
from toy_mesh import say, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gateway(shared_cluster):
    shared_cluster.broker()
    gateway = shared_cluster.gateway()
    file = write_pipeline(shared_cluster.folder, "chain", senses=toy("senses", output="text"))
    start(shared_cluster, gateway, file, "senses")
    process = psutil.Process(gateway.process.pid)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (400 << 20),) * 2)
    process.rlimit(resource.RLIMIT_CPU, (60, 60))  # decoding any one of these in full would take longer, or more room
    return gateway


def png(side):
    def block(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = block(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + head + block(b"IDAT", zlib.compress(bytes(side * (side // 8 + 1)))) + block(b"IEND", b"")
    )


def repeated(container, codec, frames, count, **settings):
    """A file whose last packet comes `count` times."""
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, **settings)
        *first, last = [packet for frame in (*frames, None) for packet in stream.encode(frame) if packet.size]
        data, start, step, base = bytes(last), last.pts, last.duration or 1, last.time_base
        output.mux(first)
        for i in range(count):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.duration = stream, base, step
            packet.pts = packet.dts = start + i * step
            output.mux(packet)
    return file.getvalue()


def silence(rate, layout, seconds):
    frame = av.AudioFrame("s16", layout, 65535)
    frame.sample_rate, frame.pts = rate, 0
    frame.planes[0].update(bytes(frame.planes[0].buffer_size))
    settings = {"rate": rate, "layout": layout, "options": {"frame_size": "65535"}}
    return repeated("matroska", "flac", [frame], seconds * rate // 65535, **settings)


def still_film(width, height, count):
    frames = [av.VideoFrame.from_ndarray(np.zeros((height * 3 // 2, width), np.uint8), "yuv420p") for _ in range(2)]
    settings = {"rate": 60, "width": width, "height": height, "options": {"preset": "ultrafast"}}
    return repeated("mp4", "libx264", frames, count, **settings)


def slow_wav():
    data = bytearray(audio_file(np.zeros(3000)))
    data[24:32] = struct.pack("<II", 1, 2)
    return bytes(data)


@pytest.mark.parametrize(
    ("part", "status", "message"),
    [
        (lambda: url_part("image", png(20_000)), 413, "pixels"),
        (lambda: audio_part(silence(8000, "mono", 100 * 3600)), 413, "3600 seconds"),
        (lambda: audio_part(silence(655_350, "7.1", 3000)), 413, "3600 seconds"),
        (lambda: audio_part(slow_wav()), 400, "1 Hz"),
        (lambda: url_part("video", still_film(1920, 1080, 40_000)), 413, "600 seconds"),
        (lambda: url_part("video", still_film(7680, 4320, 10_000)), 413, "more pixels"),
        (lambda: url_part("video", still_film(8192, 8192, 2)), 413, "frames are over"),
    ],
    ids=["png", "long flac", "wide flac", "slow wav", "long film", "wide film", "huge frame"],
)
def test_media(gateway, part, status, message):
    got, reply = gateway.request("/v1/chat/completions", {"messages": user(part())})
    assert got == status and message in reply["error"]["message"]
    say(gateway)


@pytest.mark.parametrize("item", [b"[],", b"{},", b"0,", b'"",', b"[", b'{"a":'])
def test_json(gateway, item):
    values = b'{"metadata":[' + item * ((39 << 20) // len(item))
    assert gateway.request("/v1/chat/completions", values + b"0]}")[0] == 413
    form = httpx.post(f"{gateway.url}/v1/videos", files={"extra_params": (None, values)}, timeout=60)
    assert form.status_code == 413


def test_brackets_inside_a_text_are_not_counted(gateway):
    say(gateway, '\\"[{,\\' * 300_000)


def test_compressed_bodies_and_embeddings(gateway):
    assert gateway.request("/v1/completions", gzip.compress(b"{}"), {"Content-Encoding": "gzip"})[0] == 415
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a/data.pkl", bytes(100))
        archive.writestr("a/data/0", bytes(100))
    status, reply = gateway.request("/v1/completions", {"prompt_embeds": base64.b64encode(file.getvalue()).decode()})
    assert (status, reply["error"]["param"]) == (400, "prompt_embeds")


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nX: "])
def test_endless_headers(gateway, start):
    with socket.create_connection(("127.0.0.1", gateway.port), 30) as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(1000):
            connection.sendall(b"a" * (1 << 20))
    say(gateway)
