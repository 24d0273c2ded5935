"""Reads the few flags in a model's `args` that bear on which files it needs and who can load them."""

from llmgw.proto.models import ModelSpec


def flags_of(spec: ModelSpec) -> dict[str, str]:
    """Each flag of the model or of any profile, with the word after it. `args` may still be one line of text."""
    arguments = [*spec.args, *(argument for profile in spec.profiles for argument in profile.args)]
    words = " ".join(arguments).replace("=", " ").split()
    return {
        word.replace("_", "-").partition(".")[0]: following
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if word.startswith("-")
    }
