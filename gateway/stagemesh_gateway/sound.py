"""POST /v1/audio/generate"""

from fastapi import Request, Response

from stagemesh.encoder import Encoder
from stagemesh.graph import Work
from stagemesh.messages import Audio, Brief
from stagemesh_gateway.drawing import SoundBody
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse
from stagemesh_gateway.served import Served


def prepare(served: Served, body: SoundBody) -> Work:
    model, brief = served.model(body.model), Brief(body.input)
    plan = model.plan("sound", set(), ["audio"], body.params(), body.by_stage())
    model.fit(plan, brief)
    return Work.of(model, "sound", plan, [brief], body.seed)


async def create(request: Request) -> Response:
    mesh, body = Mesh.of(request), parse(SoundBody, await request.body())
    encoder, headers = None, {}
    async for _, _, chunks in await mesh.call(request.scope, prepare(mesh, body)):
        for chunk in chunks or ():
            if isinstance(chunk, Audio):
                channels = len(chunk.samples) if chunk.samples.ndim == 2 else 1
                encoder = encoder or Encoder(
                    body.response_format, streamed=False, speed=body.speed, like=(chunk.rate, channels)
                )
                headers = {"X-Sample-Rate": str(encoder.rate), "X-Channels": str(channels)}
                await encoder.add([chunk])
    assert encoder
    return Response(encoder.finish(), 200, headers, encoder.media_type)
