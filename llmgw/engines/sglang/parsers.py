"""Which of SGLang's tool and reasoning parsers a model needs."""

from llmgw.engines.parsers import Parsers
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Weights


def choose(spec: ModelSpec, weights: Weights) -> Parsers:
    return Parsers(spec.tool_parser, spec.reasoning_parser)
