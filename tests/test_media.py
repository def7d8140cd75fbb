"""The gateway's readers of pictures, sound, video, embeddings and URLs."""

import asyncio
import base64
import gzip
import http.server
import io
import ipaddress
import socket
import threading

import numpy as np
import PIL.Image
import pytest
import torch

from harness import audio_file, image_file, video_file
from stagemesh.encoder import Encoder
from stagemesh.errors import RequestError
from stagemesh.messages import Audio
from stagemesh.settings import Settings
from stagemesh_gateway import embeds
from stagemesh_gateway.fetch import Fetcher, from_base64, is_allowed
from stagemesh_gateway.media import Decoder

SINE = 10000 * np.sin(np.arange(24000) * 2 * np.pi * 440 / 24000)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    pixels = (
        Decoder(Settings())
        .image(image_file(PIL.Image.fromarray(np.rot90(upright)), kind, exif=exif), "p", False)
        .pixels
    )
    assert np.abs(pixels.astype(int) - upright).mean() < 3


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", [255] * 3),
        ("LA", (90, 255), "PNG", [90] * 3),
        ("L", 90, "JPEG", [90] * 3),
        ("I;16", 90 << 8, "PNG", [90] * 3),
        ("P", (200, 0, 0), "GIF", [200, 0, 0]),
        ("CMYK", (0, 255, 255, 0), "JPEG", [255, 0, 0]),
    ],
)
def test_any_mode_becomes_rgb(mode, colour, kind, seen):
    assert (
        Decoder(Settings())
        .image(image_file(PIL.Image.new(mode, (4, 4), colour), kind), "p", False)
        .pixels[0, 0]
        .tolist()
        == seen
    )


@pytest.mark.parametrize("layout", ["mono", "stereo"])
def test_sound_is_mixed_down_and_resampled(layout):
    samples = Decoder(Settings()).audio(audio_file(SINE, out_rate=44100, layout=layout), "p", 16000).samples
    assert len(samples) == pytest.approx(16000, abs=2) and np.abs(np.fft.rfft(samples[:16000], 16000)).argmax() == 440


def test_joined_recordings_are_read_to_the_end():
    first, second = (
        audio_file(SINE, "mp3", "libmp3lame"),
        audio_file(SINE, "mp3", "libmp3lame", out_rate=44100, layout="stereo"),
    )
    assert len(Decoder(Settings()).audio(first + first + second, "p", 16000).samples) / 16000 == pytest.approx(
        3, abs=0.3
    )


@pytest.mark.parametrize("count", [1, 5, 300])
def test_video_frames_are_evenly_spaced(count):
    shades = np.linspace(0, 255, count)
    frames = (
        Decoder(Settings()).video(video_file([np.full((32, 48, 3), shade, np.uint8) for shade in shades]), "p").frames
    )
    expected = shades if count <= 8 else (np.arange(8) + 0.5) * 255 / 8
    assert [frame.mean() for frame in frames] == pytest.approx(expected, abs=12)


def test_limits_count_over_the_whole_request():
    decoder = Decoder(Settings(max_pixels=150, max_audio_seconds=1.5))
    for decode in (
        lambda: decoder.image(image_file(PIL.Image.new("L", (10, 10))), "p", False),
        lambda: decoder.audio(audio_file(SINE), "p", 16000),
    ):
        decode()
        with pytest.raises(RequestError, match="over the limit"):
            decode()
    with pytest.raises(RequestError, match="over the limit"):
        Decoder(Settings(max_video_seconds=1)).video(video_file([np.zeros((16, 16, 3), np.uint8)] * 20), "p")


def test_garbage_and_playlists_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(audio_file(SINE))
    cut_off, no_samples = image_file(PIL.Image.effect_noise((64, 64), 50))[:999], audio_file(SINE)[:44]
    decoder = Decoder(Settings())
    for data in (b"", b"garbage" * 99, cut_off, no_samples, b"ffconcat version 1.0\nfile private.wav\n"):
        for decode, extra in (decoder.image, [False]), (decoder.audio, [16000]), (decoder.video, []):
            with pytest.raises(RequestError, match="`where`"):
                decode(data, "where", *extra)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_embeddings_load_as_torch_saved_them(dtype):
    whole = torch.randn(1, 300, 70).to(dtype)
    for tensor in (whole, whole[0, 5:9], whole[0].T, whole[0, ::2].requires_grad_()):
        assert np.array_equal(embeds.load(saved(tensor)), tensor.detach().float().reshape(tensor.shape[-2:]).numpy())


def test_other_pickles_are_refused_and_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    ones = torch.ones(2, 2)
    for value in ([Trap(), ones], ones.to_sparse(), ones.long(), ones[0], ones[:1].expand(10**9, 2), ones / 0):
        with pytest.raises(RequestError, match="prompt_embeds"):
            embeds.load(saved(value))
    assert not (tmp_path / "sprung").exists()


def test_base64_as_tools_write_it():
    data = bytes(range(256))
    for text in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert from_base64(text.decode(), "p") == data
    with pytest.raises(RequestError):
        from_base64("not base64!", "p")


def test_which_addresses_are_public():
    """Only classifies: nothing is dialled."""
    private = (
        "127.0.0.1 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 :: ::1 fe80::1%lo fd00::1"
    )
    disguised = "::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::10.0.0.1 2002:7f00:1:: fec0::1"
    assert not [host for host in f"{private} {disguised}".split() if is_allowed(host, [])]
    assert all(is_allowed(host, []) for host in ("1.2.3.4", "2a00::1", "64:ff9b::1.2.3.4"))


@pytest.fixture
def sites():
    """Two servers of our own, on two loopback addresses."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.hits += 1
            self.send_response(302 if self.path == "/away" else 200)
            self.send_header("Location", servers[1].url)
            if self.path == "/bomb":
                self.send_header("Content-Encoding", "gzip")
                self.end_headers()
                return self.wfile.write(gzip.compress(bytes(50 << 20)))
            self.end_headers()
            return self.wfile.write(b"x" * (2 << 20 if self.path == "/large" else 3))

    servers = [http.server.HTTPServer((host, 0), Handler) for host in ("127.0.0.2", "127.0.0.1")]
    for server in servers:
        server.hits, server.url = 0, "http://{}:{}".format(*server.server_address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_url_reaches_only_what_is_allowed(sites, monkeypatch, tmp_path):
    allowed, private = sites
    settings, real = Settings(media_networks=[ipaddress.ip_network("127.0.0.2")], max_body_mb=1), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: real("127.0.0.1", *rest, **more))
    assert asyncio.run(Fetcher(settings)(allowed.url, "p")) == b"xxx"
    for url, message in [
        (private.url, "private"),
        (f"{allowed.url}/away", "private"),
        (f"http://innocent.test:{private.server_port}", "private"),
        (f"{allowed.url}/large", "over the limit"),
        (f"{allowed.url}/bomb", "over the limit"),
        (tmp_path.as_uri(), "must start with"),
        (str(tmp_path), "must start with"),
    ]:
        with pytest.raises(RequestError, match=message):
            asyncio.run(Fetcher(settings)(url, "p"))
    with pytest.raises(RequestError, match="private"):
        asyncio.run(Fetcher(Settings())(allowed.url, "p"))
    assert (allowed.hits, private.hits) == (4, 0)


def test_a_name_that_changes_its_address_is_checked_each_time(sites, monkeypatch):
    allowed, private = sites
    answers, real = [allowed.server_address, private.server_address], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, __, *rest, **more: real(*answers.pop(0), *rest, **more))
    fetch = Fetcher(Settings(media_networks=[ipaddress.ip_network("127.0.0.2")]))
    assert asyncio.run(fetch("http://shifty.test", "p")) == b"xxx"
    with pytest.raises(RequestError, match="private"):
        asyncio.run(fetch("http://shifty.test", "p"))
    assert (allowed.hits, private.hits) == (1, 0)


def test_pcm_is_rounded_and_clipped_as_ffmpeg_does_it_for_wav():
    halves = np.arange(-40, 40) / 65536
    samples = np.concatenate([np.random.default_rng(0).normal(0, 0.6, 50000), halves]).astype(np.float32)
    pcm, wav = (Encoder(name, streamed=False) for name in ("pcm", "wav"))
    for encoder in pcm, wav:
        encoder.write([Audio(samples[:7], 24000), Audio(samples[7:], 24000)])
    assert pcm.finish() == wav.finish()[44:] and pcm.samples == wav.samples == len(samples)
