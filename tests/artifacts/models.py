"""Small models with seeded weights, in the formats that publishers use."""

import base64
import json
from functools import reduce

import gguf
import numpy as np

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "vocab_size": 264,
    "eos_token_id": 257,
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def ignore(transfer):
    pass


def added_token(index, text, special=True, **flags):
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": text, "special": special, **off, **flags}


def byte_tokenizer():
    shown = [*range(33, 127), *range(161, 173), *range(174, 324)]
    vocabulary = {chr(code): index for index, code in enumerate(shown)} | {"ab": 256}
    return {
        "added_tokens": [added_token(257, "<|end|>"), added_token(258, "<|turn|>")],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"]]},
    }


def llama_tensors(config):
    random = np.random.default_rng(7)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    # Large enough that attention is sharp, so that a wrong RoPE changes the output.
    return {
        f"{name}.weight": (
            random.uniform(0.8, 1.2, shape)
            if len(shape) == 1
            else random.normal(0, 1.5 / shape[1] ** 0.5, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def save_safetensors(path, tensors, dtype="F32"):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        if dtype == "BF16":
            raw = np.ascontiguousarray(values.view("<u2")[..., 1::2]).tobytes()
        else:
            raw = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[dtype]).tobytes()
        header[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(body), len(body) + len(raw)],
        }
        body += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def save_json(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)  # It may be a link to a blob.
        (folder / name).write_text(json.dumps(value))


def save_llama(folder, *, tokenizer=None, dtype="F32", shards=1, tensors=None, **settings):
    config = LLAMA | settings
    tensors = tensors or llama_tensors(config)
    save_json(folder, {"config.json": config, "tokenizer.json": tokenizer or byte_tokenizer()})
    if shards == 1:
        save_safetensors(folder / "model.safetensors", tensors, dtype)
        return folder
    homes = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_safetensors(folder / file, {n: t for n, t in tensors.items() if homes[n] == file}, dtype)
    save_json(folder, {"model.safetensors.index.json": {"weight_map": homes}})
    return folder


def save_gguf(path, *, parts=1, values=4096, architecture="llama", edit=None):
    """A file with a true header and meaningless tensors. With `parts`, `path` is the unsplit name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=1 if parts > 1 else 0)
    writer.add_block_count(3)
    writer.add_context_length(1024)
    writer.add_embedding_length(96)
    writer.add_head_count(6)
    writer.add_head_count_kv([1, 2, 1])
    writer.add_token_list([f"token{index}" for index in range(50)])
    if edit:
        edit(writer)
    for part in range(parts):
        writer.add_tensor(f"t{part}", np.random.default_rng(part).random(values, np.float32))
    return finish_gguf(writer, path)


LORA_MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def lora_matrices(config, rank, seed):
    """A and B for each layer and module of a Llama model, large enough to change what it says."""
    random = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    sizes = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
    sizes += [(inner, hidden), (inner, hidden), (hidden, inner)]
    return {
        (layer, module): (
            random.normal(0, inputs**-0.5, (rank, inputs)).astype(np.float32),
            random.normal(0, 0.5 * rank**-0.5, (outputs, rank)).astype(np.float32),
        )
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in zip(LORA_MODULES, sizes, strict=True)
    }


def save_peft(folder, base=LLAMA, *, rank=8, seed=1, extra=None, **settings):
    """A LoRA adapter as PEFT saves it. `base` is the config.json of a Llama model."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": [module.partition(".")[2] for module in LORA_MODULES],
        "bias": "none",
    }
    save_json(folder, {"adapter_config.json": config | settings})
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{half}.weight": values
        for (layer, module), pair in lora_matrices(base, rank, seed).items()
        for half, values in zip("AB", pair, strict=True)
    }
    save_safetensors(folder / "adapter_model.safetensors", tensors | (extra or {}))
    return folder


def save_gguf_adapter(path, base=LLAMA, *, rank=8, seed=1, architecture="llama"):
    """A LoRA adapter that llama.cpp loads. `base` is the config.json of a Llama model."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 2 * rank)
    for (layer, module), pair in lora_matrices(base, rank, seed).items():
        for half, values in zip("ab", pair, strict=True):
            writer.add_tensor(f"blk.{layer}.{LORA_MODULES[module]}.weight.lora_{half}", values)
    return finish_gguf(writer, path)


def finish_gguf(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_projector(path, width=96, title=None):
    """A Gemma 3 vision projector that llama.cpp loads beside any model of this width."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    if title:
        writer.add_name(title)
    own, patch, side = 32, 4, 8
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "gemma3")
    sizes = {
        "image_size": patch * side,
        "patch_size": patch,
        "embedding_length": own,
        "projection_dim": width,
    }
    sizes |= {"feed_forward_length": 2 * own, "block_count": 1, "attention.head_count": 2}
    for key, value in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    shapes = {"v.patch_embd": (own, 3, patch, patch), "v.position_embd": (side**2, own)}
    shapes |= {f"v.blk.0.attn_{part}": (own, own) for part in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (2 * own, own), "v.blk.0.ffn_down": (own, 2 * own)}
    shapes |= {"v.blk.0.ln1": (own,), "v.blk.0.ln2": (own,)}
    shapes |= {"mm.soft_emb_norm": (own,), "mm.input_projection": (own, width)}
    random = np.random.default_rng(3)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.3, shape).astype(np.float32))
    return finish_gguf(writer, path)


MISTRAL = {
    "dim": 64,
    "n_layers": 2,
    "head_dim": 64,
    "hidden_dim": 96,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "vocab_size": 384,
    "max_position_embeddings": 512,
}
_MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    **{f"mlp.{part}_proj": f"feed_forward.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)},
}


def save_mistral(folder, **params):
    """A model in Mistral's own format, whose tokenizer has a token for each byte."""
    vocabulary = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    settings = {"pattern": r"\S+|\s+", "num_vocab_tokens": 256, "version": "v7"}
    settings |= {"default_vocab_size": 384, "default_num_special_tokens": 128}
    save_json(
        folder, {"params.json": MISTRAL | params, "tekken.json": {"config": settings, "vocab": vocabulary}}
    )
    tensors = {}
    for name, values in llama_tensors(LLAMA | {"vocab_size": 384, "head_dim": 64}).items():
        own_name = reduce(lambda text, pair: text.replace(*pair), _MISTRAL_NAMES.items(), name)
        tensors[own_name] = values
    save_safetensors(folder / "consolidated.safetensors", tensors, "BF16")
    return folder
