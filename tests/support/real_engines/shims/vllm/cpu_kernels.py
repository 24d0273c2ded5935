"""The CPU kernels that vLLM's CUDA wheel lacks, in plain torch. They are slow, and enough for small dense models.

A batch is the tokens of several requests in a row, and `starts` holds where each request begins. The KV cache has
the shape (blocks, heads, block size, head size), and row N of `block_table` lists the blocks of request N.
"""

import multiprocessing

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.utils import cpu_triton_utils


def map_slots(starts, positions, block_table, slots, block_size):
    """Finds each token's place in the cache."""
    owners = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff().long())
    positions = positions[: len(owners)]
    blocks = block_table[owners, positions // block_size].long()
    slots[: len(owners)] = blocks * block_size + positions % block_size


def map_slots_for_triton(tokens, most_tokens, starts, positions, block_table, stride, slots, block_size, *_):
    map_slots(starts, positions, block_table, slots, block_size)


def store_in_cache(keys, values, key_cache, value_cache, slots, *_):
    block_size, count = key_cache.shape[2], min(len(slots), len(keys))
    blocks, offsets = slots[:count] // block_size, slots[:count] % block_size
    key_cache[blocks, :, offsets] = keys[:count]
    value_cache[blocks, :, offsets] = values[:count]


def _from_cache(cache, blocks, length):
    """One request's keys or values, as (heads, tokens, head size)."""
    used = blocks[: -(-length // cache.shape[2])].long()
    return cache[used].transpose(0, 1).flatten(1, 2)[:, :length]


def attend(
    queries, key_cache, value_cache, out, starts, lengths, scale, causal, alibi, window, block_table, *_
):
    starts = starts.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], lengths.tolist(), block_table, strict=False):
        # The new tokens are the last of their request.
        new = end - start
        mask = torch.ones(new, length, dtype=torch.bool).tril(length - new) if causal else None
        attended = scaled_dot_product_attention(
            queries[start:end].transpose(0, 1)[None],
            _from_cache(key_cache, blocks, length)[None],
            _from_cache(value_cache, blocks, length)[None],
            attn_mask=mask,
            scale=scale,
            enable_gqa=True,
        )
        out[start:end] = attended[0].transpose(0, 1)


def rotate(positions, queries, keys, head_size, cos_and_sin, is_neox, *_):
    """Applies the rotary position embedding, in place."""
    cos, sin = cos_and_sin[positions.flatten()].unsqueeze(1).chunk(2, dim=-1)
    for tensor in (queries, keys):
        if tensor is None:
            continue
        heads = tensor.view(len(cos), -1, head_size)[..., : cos_and_sin.shape[-1]]
        x, y = heads.chunk(2, dim=-1) if is_neox else (heads[..., ::2], heads[..., 1::2])
        turned_x, turned_y = x * cos - y * sin, y * cos + x * sin
        x.copy_(turned_x)
        y.copy_(turned_y)


def sample(logits, seeds):
    tokens = [
        torch.multinomial(row.softmax(dim=-1), 1, generator=torch.Generator().manual_seed(seed))
        for row, seed in zip(logits, seeds.tolist(), strict=True)
    ]
    return torch.cat(tokens)


kernels = torch.ops._C
kernels.init_cpu_memory_env = lambda numa_nodes: None
kernels.get_scheduler_metadata = lambda *_: torch.empty(0)
kernels.compute_slot_mapping_kernel_impl = map_slots
kernels.cpu_attn_reshape_and_cache = store_in_cache
kernels.cpu_attention_with_kv_cache = attend
kernels.rotary_embedding = rotate
kernels.greedy_argmax = lambda logits: logits.argmax(dim=-1)
kernels.fused_gumbel_argmax = sample
# vLLM 0.32.0's own wrapper of this kernel expects other arguments than it is given.
cpu_triton_utils._compute_slot_mapping_kernel_impl = map_slots_for_triton

# The CPU platform spawns its engine core, for OpenMP's sake. Forking, as on a GPU, saves a second round of imports.
_fork = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method=None: _fork
