"""The transformer that SigLIP and wav2vec share: each token sees every other, and the norms come first."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.linear import stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights


def layer_norm(weights: Weights, place: Placement, eps: float) -> Callable[[Tensor], Tensor]:
    weight, bias = place(weights["weight"]), place(weights["bias"])
    return lambda x: F.layer_norm(x, weight.shape, weight, bias, eps)


def encoder(
    weights: Weights, names: Sequence[str], heads: int, eps: float, approximate: str, place: Placement
) -> Callable[[Tensor, int], Tensor]:
    """From embeddings [tokens, hidden], of which only the first so many are attended to.

    `names` are those of the list of layers and the last norm, and then of a layer's two norms and its MLP's halves.
    """
    layers, last = [], layer_norm(weights / names[1], place, eps)
    for one in (weights / names[0] / i for i in range((weights / names[0]).count(f"{names[2]}.bias"))):
        qkv = stored(one / "self_attn", place, "q_proj", "k_proj", "v_proj", biased=True)
        others = (stored(one, place, name, biased=True) for name in ("self_attn.out_proj", *names[4:]))
        layers.append((*(layer_norm(one / name, place, eps) for name in names[2:4]), qkv, *others))

    def encode(x: Tensor, real: int) -> Tensor:
        for first, second, qkv, out, up, down in layers:
            query, key, value = qkv(first(x)).view(1, len(x), 3, heads, -1).permute(2, 0, 3, 1, 4)
            heard = F.scaled_dot_product_attention(query, key[:, :, :real], value[:, :, :real])
            x = x + out(heard[0].transpose(0, 1).flatten(1))
            x = x + down(F.gelu(up(second(x)), approximate=approximate))
        return last(x)

    return encode
