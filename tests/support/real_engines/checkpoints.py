"""Checkpoints as folders, for an engine that runs outside llmgw."""

from llmgw.artifacts import weights
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.layout import lay_out
from tests.support.places import cache_folder

RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2"


def download(source):
    """Fetches a model into the test cache as a server does, and lays it out as a node does."""
    cache = Cache(cache_folder())
    served = weights.prepare(cache, weights.pin(cache, source), lambda _: None, "vllm")
    return lay_out(cache, served, cache.folder("real-engines", "checkpoints", key_of(source))).entry
