"""Settings. Each is also the environment variable `STAGEMESH_<NAME>`; docs/configuration.md lists them."""

import os
from collections import Counter
from ipaddress import IPv4Network, IPv6Network, ip_address
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, FilePath, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from stagemesh import typos
from stagemesh.errors import SetupError

MB = 1 << 20
_ELSEWHERE = ("revision", "set", "replicas", "stage", "platform", "models", "url")  # variables that are not fields


def _is_slip(name: str, near: str) -> bool:
    """One letter too many, too few or wrong, or some out of order."""
    return (Counter(name) - Counter(near)).total() <= 1 and (Counter(near) - Counter(name)).total() <= 1


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STAGEMESH_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(8091, ge=1, le=65535)
    gateways: int = Field(1, ge=1, le=64)  # the processes of `serve` that share the port
    api_key: str | None = None
    omni: bool = False  # vLLM-Omni's defaults and reply shapes, where they are not OpenAI's
    allow_no_key: bool = False
    published_host: str | None = None  # where a container's port is published, which then counts instead of `host`
    public_url: str | None = None  # how clients reach the gateway, where its Host header does not say
    allowed_hosts: list[str] = []  # public names by which a gateway with no key may be called
    allowed_origins: list[str] = []  # web pages that may call it
    log_error_text: bool = False
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    probe_port: int | None = Field(None, ge=1, le=65535)  # a worker's
    nats_url: str | None = None
    nats_token_file: FilePath | None = None
    nats_creds: FilePath | None = None
    nats_ca: FilePath | None = None
    nats_cert: FilePath | None = None
    nats_key: FilePath | None = None
    data_dir: Path = Path.home() / ".local/share/stagemesh"

    request_timeout: float = Field(900, gt=0)
    video_timeout: float = Field(3600, gt=0)
    replica_timeout: float = Field(120, gt=0)
    drain_timeout: float | None = Field(None, ge=0)
    stuck_timeout: float = Field(120, gt=0)
    ack_wait: float = Field(2, gt=0)
    connector: str = "pool"
    shm_mb: int = Field(1024, ge=0)
    log_mb: int = Field(512, ge=8)
    shared_gpu: bool = True
    replica_list: Path | None = None  # set by `serve`
    requests_per_replica: int = Field(8, ge=1)
    scale_down_after: float = Field(120, gt=0)

    max_waiting: int = Field(32, ge=0)
    pace_speech: bool = True
    gateway_mb: int = Field(2048, ge=1)
    max_body_mb: int = Field(40, ge=1)
    max_audio_seconds: float = Field(3600, gt=0)
    max_video_seconds: float = Field(600, gt=0)
    max_pixels: int = Field(128_000_000, ge=1)
    max_voices: int = Field(1000, ge=0)
    image_store_mb: int = Field(1024, ge=0)
    max_videos: int = Field(1000, ge=0)
    video_hours: float = Field(24, gt=0)
    video_frames: int = Field(8, ge=1)
    timed_video_frames: int = Field(64, ge=2)
    media_networks: list[IPv4Network | IPv6Network] = []  # private networks that media URLs may reach
    expected_models: list[str] = []  # the models that /health is about; by default, all

    @classmethod
    def read(cls, **flags: Any) -> "Settings":
        """Other programs set variables with this prefix, as Kubernetes does, so only a near miss counts as a typo."""
        known = [*cls.model_fields, *_ELSEWHERE]
        for name in (key[10:].lower() for key in os.environ if key.upper().startswith("STAGEMESH_")):
            near = name not in known and typos.nearest(name, known, 0.75)
            if near and _is_slip(name, near):
                raise SetupError(f"STAGEMESH_{name.upper()} is not a setting. Did you mean STAGEMESH_{near.upper()}?")
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as errors:
            raise SetupError("; ".join(f"setting {e['loc'][0]}: {e['msg']}" for e in errors.errors())) from None
        except SettingsError as error:
            raise SetupError(f"{error}; lists are written as JSON") from None

    def check_exposure(self) -> None:
        host = self.published_host or self.host
        try:
            loopback = host == "localhost" or ip_address(host.strip("[]")).is_loopback
        except ValueError:
            loopback = False
        if not (loopback or self.api_key or self.allow_no_key):
            raise SetupError(
                f"anyone who can reach {host} could use it. Give --api-key or STAGEMESH_API_KEY, "
                f"or set STAGEMESH_ALLOW_NO_KEY=1"
            )

    @property
    def worker_drain(self) -> float:
        return 30 if self.drain_timeout is None else self.drain_timeout

    @property
    def gateway_drain(self) -> float:
        """A worker can hand its requests on, but a gateway's connections end with it."""
        return self.request_timeout if self.drain_timeout is None else self.drain_timeout

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"
