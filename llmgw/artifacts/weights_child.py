"""The process that reads a model's files: to pin them, to copy them into the cache, or to convert them."""

from pathlib import Path
from typing import Any

from llmgw.artifacts import adapters, chat_template, child, gguf_model, weights_checkpoint
from llmgw.artifacts.cache import CHUNK, Cache, explained
from llmgw.artifacts.convert.conversion import OUTPUT_TYPES, Conversion
from llmgw.artifacts.convert.safetensors import INDEX, SINGLE
from llmgw.artifacts.layout import blob_name, parts_of
from llmgw.artifacts.progress import Meter
from llmgw.artifacts.shape import shape_of
from llmgw.artifacts.tree import LocalTree, Tree, plain_name
from llmgw.artifacts.weights_config import classes_of, task_of
from llmgw.proto.errors import BadInput, NotFound, Refused, Unavailable
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.weights import Adapter, ServedWeights, Source, Weights


def examine(cache: Cache, text: str) -> Weights:
    """Pins a path, or a repository at a commit."""
    source = Source.parse(text)
    if source.scheme == "hf":
        from llmgw.artifacts.hub import Hub, HubTree  # Here, so that other work does not wait for httpx.

        with Hub(source.location, source.revision) as hub:
            return _choose(HubTree(hub, cache), text, source)
    path = Path(source.location)
    named_gguf = path.suffix.lower() == ".gguf" and plain_name(path.name)
    if named_gguf and (first := parts_of(path.name)[0]) != path.name:
        raise BadInput(f"{path} is not the first part of its model; name {first}")
    try:
        path.stat()
    except OSError:
        if source.scheme == "shared" and named_gguf:
            return Weights(source=text, format="gguf")
        if source.scheme == "shared":
            raise NotFound(
                f"the server cannot see {path} to choose a model in it; name a .gguf file"
            ) from None
        with explained(path):
            if not path.exists():
                raise NotFound(f"{path} does not exist on the server") from None
    if path.is_dir():
        with LocalTree.of_folder(str(path), path) as tree:
            return _choose(tree, text, source)
    if not named_gguf:
        raise BadInput(f"{path} is not a model; name a .gguf file, or a folder of GGUF or safetensors files")
    parts = {part: path.with_name(part) for part in parts_of(path.name) if path.with_name(part).exists()}
    with LocalTree(str(path.parent), parts) as tree:
        return _pin_gguf(tree, text, path.name)


def examine_adapter(cache: Cache, text: str) -> Adapter:
    source = Source.parse(text)
    path = Path(source.location)
    if source.scheme == "hf":
        from llmgw.artifacts.hub import Hub, HubTree

        with Hub(source.location, source.revision) as hub:
            return adapters.pin_peft(HubTree(hub, cache), text)
    if path.is_dir():
        with LocalTree.of_folder(str(path), path) as tree:
            return adapters.pin_peft(tree, text)
    with LocalTree(str(path.parent), {path.name: path}) as tree:
        return adapters.pin_gguf(tree, text, path.name)


def _choose(tree: Tree, text: str, source: Source) -> Weights:
    offered = gguf_model.choices(tree.names)
    if first := gguf_model.choose(offered, source.quant):
        return _pin_gguf(tree, text, first)
    convertible = SINGLE in tree.names or INDEX in tree.names
    if convertible and (source.quant or "F16").upper() in OUTPUT_TYPES:
        return _pin_safetensors(tree, text, source.quant)
    if not offered and not convertible:
        raise BadInput(f"{tree.label} holds no model: it has no .gguf file and no {SINGLE}")
    if source.scheme != "hf":
        raise BadInput(
            f"{tree.label} holds several models; name one of {', '.join([*offered.values()][:40])}"
        )
    labels = ", ".join(list(dict.fromkeys([*offered, *(OUTPUT_TYPES if convertible else [])]))[:40])
    if source.quant:
        raise NotFound(f"{tree.label} has no {source.quant}; after the colon, write one of {labels}")
    raise BadInput(f"{tree.label} holds several models; end the source with a colon and one of {labels}")


def _pin_safetensors(tree: Tree, text: str, quant: str | None) -> Weights:
    names, size = weights_checkpoint.examine(tree)
    config, output_type = tree.json("config.json"), (quant or "F16").upper()
    conversion, refusal = None, None
    try:
        conversion = Conversion(tree, output_type)
    except Refused as error:
        # Naming a type asks for the conversion. Otherwise vLLM and SGLang may still serve the files.
        if quant or isinstance(error, Unavailable):
            raise
        refusal = str(error)
    return Weights(
        source=text,
        format="safetensors",
        files=[tree.describe(name) for name in sorted(names)],
        task=task_of(tree, config),
        shape=shape_of(config),
        served_size=conversion.size if conversion else None,
        converted_to=output_type if conversion else None,
        unconvertible=refusal,
        checkpoint_size=size,
        classes=classes_of(config),
        chat_template=chat_template.of_checkpoint(tree),
    )


def _pin_gguf(tree: Tree, text: str, first: str) -> Weights:
    parts, task, shape, template = gguf_model.examine(tree, first)
    files = [tree.describe(part) for part in parts]
    size = sum(file.size for file in files)
    return Weights(
        source=text,
        format="gguf",
        files=files,
        task=task,
        shape=shape,
        served_size=size,
        chat_template=template,
    )


def build(
    cache: Cache, weights: Weights, paths: dict[str, Path], scratch: Path, on_transfer: OnTransfer
) -> ServedWeights:
    """Makes the blobs that nodes load, by way of the file `scratch`."""
    source = Source.parse(weights.source)
    label = source.location if source.scheme != "hf" else f"hf:{source.location}"
    blobs: list[Blob] = []
    with LocalTree(label, paths) as tree:
        tree.check_unchanged(weights.files)
        if weights.converted_to:
            conversion = Conversion(tree, weights.converted_to)
            cache.need_room(conversion.size, f"converting {label}")
            meter = Meter(f"converting {label}", conversion.size, on_transfer)
            with explained(cache.root):
                conversion.write(scratch, meter.add)
            tree.check_unchanged(weights.files)
            blobs.append(cache.adopt(scratch, "model.gguf", meter.beat))
        else:
            # A size and a time can be forged, so the content is checked again, on the files now open.
            if weights.format == "gguf":
                gguf_model.examine(tree, weights.files[0].name)
            else:
                weights_checkpoint.examine(tree)
            size = sum(file.size for file in weights.files)
            cache.need_room(size, f"a copy of {label}")
            meter = Meter(f"copying {label}", size, on_transfer)
            for file in weights.files:
                with explained(cache.root), scratch.open("wb") as copy:
                    for start in range(0, file.size, CHUNK):
                        meter.add(copy.write(tree.read(file.name, start, CHUNK)))
                tree.check_unchanged([file])
                blobs.append(cache.adopt(scratch, blob_name(weights, file.name), meter.beat))
    meter.report()
    return ServedWeights(entry=blobs[0].name, blobs=blobs)


def _handle(request: dict[str, Any], on_transfer: OnTransfer) -> object:
    cache = Cache(Path(request["cache"]))
    if request["do"] == "examine":
        return examine(cache, request["source"]).model_dump()
    if request["do"] == "examine_adapter":
        return examine_adapter(cache, request["source"]).model_dump()
    paths = {name: Path(path) for name, path in request["paths"].items()}
    weights = Weights.model_validate(request["weights"])
    return build(cache, weights, paths, Path(request["scratch"]), on_transfer).model_dump()


if __name__ == "__main__":
    child.serve(_handle)
