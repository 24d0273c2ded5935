"""BERT encoders that sentence-transformers has given a pooling step."""

from typing import Any

from gguf import GGUFWriter, PoolingType

from llmgw.artifacts.convert.recipe import Recipe, UnsupportedSetting, WantedTensor, amount, count, require
from llmgw.artifacts.convert.tokenizer import add_word_piece
from llmgw.artifacts.tree import Tree, quoted
from llmgw.proto.weights import Shape
from llmgw.util.errors import BadInput, Refused

_POOLING = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
}


def describe(writer: GGUFWriter, tree: Tree, config: dict[str, Any]) -> Recipe:
    if config.get("architectures") == ["BertForSequenceClassification"]:
        # Converted, ms-marco-MiniLM-L6-v2 scores a matching pair -1.5 where the original gives 8.5.
        raise Refused(
            "llama.cpp gives a BertForSequenceClassification reranker wrong scores, since it cannot mark the "
            "document apart from the query; serve it with vLLM, or use a GGUF reranker"
        )
    require(config, "architectures", ["BertModel"])
    require(config, "hidden_act", "gelu")
    require(config, "position_embedding_type", "absolute")
    require(config, "is_decoder", False)
    hidden, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    if hidden % heads:
        raise BadInput("config.json needs num_attention_heads to divide hidden_size")
    shape = Shape(
        architecture="bert",
        layers=count(config, "num_hidden_layers", limit=512),
        hidden_size=hidden,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        vocabulary=count(config, "vocab_size", limit=2**21),
        max_context=count(config, "max_position_embeddings", 512),
    )
    inner, segments = count(config, "intermediate_size"), count(config, "type_vocab_size", 2)
    writer.add_feed_forward_length(inner)
    writer.add_layer_norm_eps(amount(config, "layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(segments)
    writer.add_pooling_type(_pooling(tree))
    add_word_piece(writer, tree, shape.vocabulary)

    tensors = {
        f"embeddings.{part}_embeddings.weight": WantedTensor(
            f"{name}.weight", (rows, hidden), exact=part != "word"
        )
        for part, name, rows in (
            ("word", "token_embd", shape.vocabulary),
            ("position", "position_embd", shape.max_context),
            ("token_type", "token_types", segments),
        )
    }
    block = {
        "attention.self.query": WantedTensor("attn_q", (hidden, hidden)),
        "attention.self.key": WantedTensor("attn_k", (hidden, hidden)),
        "attention.self.value": WantedTensor("attn_v", (hidden, hidden)),
        "attention.output.dense": WantedTensor("attn_output", (hidden, hidden)),
        "attention.output.LayerNorm": WantedTensor("attn_output_norm", (hidden,)),
        "intermediate.dense": WantedTensor("ffn_up", (inner, hidden)),
        "output.dense": WantedTensor("ffn_down", (hidden, inner)),
        "output.LayerNorm": WantedTensor("layer_output_norm", (hidden,)),
    }
    with_bias = {"embeddings.LayerNorm": WantedTensor("token_embd_norm", (hidden,))} | {
        f"encoder.layer.{layer}.{part}": wanted._replace(name=f"blk.{layer}.{wanted.name}")
        for layer in range(shape.layers)
        for part, wanted in block.items()
    }
    for part, wanted in with_bias.items():
        tensors[f"{part}.weight"] = WantedTensor(f"{wanted.name}.weight", wanted.shape)
        tensors[f"{part}.bias"] = WantedTensor(f"{wanted.name}.bias", wanted.shape[:1])
    return Recipe(shape, tensors, r"pooler\..*|embeddings\.position_ids")


def _pooling(tree: Tree) -> PoolingType:
    if "modules.json" not in tree.names:
        raise Refused("there is no modules.json of sentence-transformers to say how to pool an embedding")
    modules = tree.json("modules.json", list)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UnsupportedSetting("the list of modules", kinds, "Transformer, Pooling and Normalize")
    if (name := f"{modules[1]['path']}/config.json") not in tree.names:
        raise BadInput(f"modules.json points to {quoted(name)}, which is missing")
    settings = tree.json(name)
    modes = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if on and "pooling_mode_" in key
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) != 1 or modes[0] not in _POOLING:
        raise UnsupportedSetting("the pooling", modes, "mean or cls")
    return _POOLING[modes[0]]
