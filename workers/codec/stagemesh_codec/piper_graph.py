"""Cuts a Piper voice's ONNX graph in three, and turns its random nodes into inputs.

phonemes, duration noise -> [encoder] -> priors, latent noise -> [flow] -> latents -> [decoder] -> waveform
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from stagemesh.errors import SetupError
from stagemesh.messages import Chunk, Tensor
from stagemesh.stage import Options


class PiperOptions(Options):
    slots: Annotated[int, msgspec.Meta(ge=1)] = 64


class PiperLatents(Chunk):
    """Some frames of one utterance, which is decoded with no context from any other."""

    frames: Tensor  # float32 [channels, n]
    last: bool
    speaker: dict[str, Tensor]  # the decoder's other inputs; empty if the model has one voice


class Piece:
    """A part of the graph. Several threads may call it at once."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other stages need the cores
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
        self.inputs, self._outputs = (
            [value.name for value in side] for side in (model.graph.input, model.graph.output)
        )

    def __call__(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        results = self._session.run(None, {name: values[name] for name in self.inputs})
        return dict(zip(self._outputs, results, strict=True))


class Voice:
    def __init__(self, path: Path) -> None:
        self._model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
        graph = self._model.graph
        random = [node for node in graph.node if node.op_type == "RandomNormalLike"]
        first = [node for node in graph.node if "dec.conv_pre.weight" in node.input]
        if len(random) != 2 or len(first) != 1:
            raise SetupError(f"{path} is not laid out like a Piper (VITS) voice")
        self.duration_noise, self.latent_noise = (node.output[0] for node in random)
        self.prior, self.latents, self.waveform = random[1].input[0], first[0].input[0], graph.output[0].name
        self._nodes = [node for node in graph.node if node.op_type != "RandomNormalLike"]
        self._width, self._channels, _ = next(
            weight.dims for weight in graph.initializer if weight.name == "dec.conv_pre.weight"
        )
        self.decoder_inputs = self._frontier(self.latents)

    def _frontier(self, cut: str) -> list[str]:
        """What the nodes that follow `cut` need from those that do not."""
        fixed = {weight.name for weight in self._model.graph.initializer}
        fixed |= {"", *(node.output[0] for node in self._nodes if node.op_type == "Constant")}
        after, needed = {cut}, {cut: None}
        for node in self._nodes:
            if after.intersection(node.input):
                needed |= dict.fromkeys(name for name in node.input if name not in after and name not in fixed)
                after.update(node.output)
        return list(needed)

    def _extract(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        graph, needed, nodes = self._model.graph, set(outputs) - set(inputs), []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(name for name in node.input if name not in inputs)
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}

        def declare(names: Sequence[str]) -> list[Any]:
            return [helper.make_tensor_value_info(n, types.get(n) or onnx.TensorProto.FLOAT, None) for n in names]

        weights = [weight for weight in graph.initializer if weight.name in needed]
        piece = helper.make_graph(nodes[::-1], "piece", declare(inputs), declare(outputs), weights)
        return helper.make_model(piece, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)

    def acoustic(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        between = self._frontier(self.latent_noise)[1:]
        inputs = [*(value.name for value in self._model.graph.input), self.duration_noise]
        encoder = self._extract(inputs, list(dict.fromkeys([self.prior, *between])))
        return encoder, self._extract([self.latent_noise, *between], [self.latents])

    def decoder(self) -> onnx.ModelProto:
        """Its inputs have a height of one: [1, channels, 1, frames]. ONNX Runtime has fast kernels only for 2-D."""
        model = self._extract(self.decoder_inputs, [self.waveform])
        weights = {weight.name: weight for weight in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type in ("Conv", "ConvTranspose"):
                weights[node.input[1]].dims.insert(2, 1)
                for attribute in (attribute for attribute in node.attribute if attribute.ints):
                    first, last = attribute.ints[0], attribute.ints[-1]
                    attribute.ints[:] = [0, first, 0, last] if attribute.name == "pads" else [1, first]
        return model

    def decoder_geometry(self) -> tuple[int, int]:
        """Samples for each frame, and how many frames on either side can change them."""
        rate, reach = {self.latents: 1}, {self.latents: 0.0}
        for node in self._nodes:
            if not (sources := [name for name in node.input if name in rate]):
                continue
            scale, frames = rate[sources[0]], max(reach[name] for name in sources)
            if node.op_type in ("Conv", "ConvTranspose"):
                size = {a.name: a.ints[0] for a in node.attribute if a.ints}
                scale *= size["strides"]
                frames += size["dilations"] * (size["kernel_shape"] - 1) / 2 / scale
            for name in node.output:
                rate[name], reach[name] = scale, frames
        return rate[self.waveform], math.ceil(reach[self.waveform])

    def blank_latents(self) -> PiperLatents:
        speaker = {name: np.zeros((1, self._width, 1), np.float32) for name in self.decoder_inputs[1:]}
        return PiperLatents(np.zeros((self._channels, 32), np.float32), True, speaker)
