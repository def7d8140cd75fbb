"""Lets the official vLLM 0.36 wheel run on a CPU, for tests.

It supplies, in plain torch, the C++ operators that only the CPU build has. It is tied to vLLM's internals, and has no
ALiBi, sinks or soft cap. It does nothing unless VLLM_TARGET_DEVICE is cpu.
"""

import os

import torch
import torch.nn.functional as F


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **_):
    rows = (slots[: len(key)] >= 0).nonzero()[:, 0]
    block, offset = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[block, :, offset] = key[rows]
    value_cache[block, :, offset] = value[rows]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal,
    alibi_slopes, sliding_window, block_table, softcap, s_aux, **_,
):  # fmt: skip
    assert alibi_slopes is None and not softcap and s_aux is None
    starts = query_start_loc.tolist()
    _, heads, block_size, head_dim = key_cache.shape
    for row, length in enumerate(seq_lens.tolist()[: len(starts) - 1]):
        start, end = starts[row], starts[row + 1]
        if start == end:
            continue
        blocks = block_table[row, : -(-length // block_size)].long()
        key, value = (
            cache[blocks].transpose(0, 1).reshape(heads, -1, head_dim)[:, :length] for cache in (key_cache, value_cache)
        )
        mask = None
        if causal and (end - start > 1 or sliding_window > 0):
            distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
            mask = distance >= 0
            if sliding_window > 0:
                mask &= distance < sliding_window
        attended = F.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], key[None], value[None], mask, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)


def compute_slot_mapping(query_start_loc, positions, block_table, slots, block_size):
    starts = query_start_loc.tolist()
    for row in range(len(starts) - 1):
        span = slice(starts[row], starts[row + 1])
        slots[span] = block_table[row, positions[span] // block_size].long() * block_size + positions[span] % block_size


def apply_top_k_top_p(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def cpu_fused_moe(out, x, gate_up, down, gate_up_bias, down_bias, weights, chosen, skip_weighted, activation, isa):
    assert activation == "silu" and gate_up_bias is None and not skip_weighted
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[chosen]).chunk(2, -1)
    out.copy_(torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[chosen], weights.to(x.dtype)))


class InOneBlock:
    """Runs vLLM's sampling kernel once for each row: Triton's interpreter is as slow for a block of any size."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def launch(*arguments, BLOCK_SIZE, **keywords):
            arguments[2].fill_(-torch.inf)  # each block's maximum; those that do not run must not win
            self.kernel[grid[0], 1](*arguments, BLOCK_SIZE=BLOCK_SIZE << (grid[1] - 1).bit_length(), **keywords)

        return launch


def register():
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    from vllm import _cpu_ops
    from vllm.v1.worker.gpu.sample import gumbel

    gumbel._gumbel_sample_kernel = InOneBlock(gumbel._gumbel_sample_kernel)
    for op in (cpu_attn_get_scheduler_metadata, cpu_attn_reshape_and_cache, cpu_attention_with_kv_cache):
        setattr(_cpu_ops, op.__name__, op)
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    torch.ops._C.compute_slot_mapping_kernel_impl = compute_slot_mapping
    torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    torch.ops._C.cpu_fused_moe = cpu_fused_moe
    torch.ops._C.cpu_topk_topp_exact = apply_top_k_top_p
