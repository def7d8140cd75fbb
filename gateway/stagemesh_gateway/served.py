"""What it takes to check and plan a request: the settings, and the models. A `Mesh` is this with a broker."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from stagemesh import typos
from stagemesh.errors import RequestError
from stagemesh.graph import Model
from stagemesh.settings import Settings


@dataclass(frozen=True)
class Served(ABC):
    settings: Settings

    @abstractmethod
    def models(self) -> dict[str, Model]: ...

    def starting(self) -> list[str]:
        return []

    def model(self, name: str | None) -> Model:
        models = self.models()
        if name is None and len(models) == 1:
            return next(iter(models.values()))
        if name in models:
            return models[name]
        if not models or name in self.starting():
            raise RequestError("The model is still loading; /health answers 200 once it is ready.", "model", 503)
        served = f"Served here: {', '.join(sorted(models))}."
        if name is None:
            raise RequestError(f"`model` is required. {served}", "model")
        message = f"The model {name[:200]!r} does not exist. {served}{typos.hint(name, models) * (len(models) > 1)}"
        raise RequestError(message, "model", 404, "model_not_found")

    async def recall(self, audio_id: str, param: str) -> str:
        raise RequestError("This audio id is unknown or has expired; send its transcript as `content`.", param)
