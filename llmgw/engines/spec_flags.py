"""Reads the few flags in a model's `args` that bear on which files it needs and who can load them."""

from llmgw.proto.models import ModelSpec


def arguments_of(spec: ModelSpec) -> list[str]:
    return [*spec.args, *(argument for profile in spec.profiles for argument in profile.args)]


def flags_of(spec: ModelSpec) -> dict[str, str]:
    """Each flag of the model or of any profile, with the word after it. `args` may still be one line of text."""
    words = " ".join(arguments_of(spec)).replace("=", " ").split()
    return {
        word.replace("_", "-").partition(".")[0]: following
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if word.startswith("-")
    }
