"""Short ways to pin a source."""

from llmgw.artifacts import weights, weights_examine
from llmgw.artifacts.layout import lay_out
from llmgw.engines import loadable
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Selection


def examine(cache, source, **selection):
    """Pins in this process, which saves starting another."""
    return weights_examine.model(cache, source, Selection(**selection))


def pin_model(cache, source, **settings):
    return weights.pin_model(cache, ModelSpec(name="m", source=source, **settings))


def on_a_node(cache, pinned, folder, engine="llamacpp"):
    return lay_out(cache, weights.prepare(cache, pinned, lambda _: None, engine), folder)


def names(pinned):
    return [file.name for file in pinned.files]


def refusal(engine, pinned, versions=(), **settings):
    return loadable.refusal(engine, ModelSpec(name="m", source=pinned.source, **settings), pinned, versions)
