"""The process that reads a model's files: to pin them, to copy them into the cache, or to convert them."""

from pathlib import Path
from typing import Any

from llmgw.artifacts import child, gguf_header, weights_checkpoint, weights_examine
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.convert.conversion import Conversion
from llmgw.artifacts.convert.lora import AdapterConversion
from llmgw.artifacts.layout import FileSet
from llmgw.artifacts.progress import Meter
from llmgw.artifacts.tree import LocalTree
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.weights import Selection, ServedFiles, Source, Weights
from llmgw.util.files import CHUNK, explained


def build(
    cache: Cache, wanted: FileSet, paths: dict[str, Path], scratch: Path, on_transfer: OnTransfer
) -> ServedFiles:
    """Makes the blobs that nodes load, by way of the file `scratch`."""
    source = Source.parse(wanted.source)
    label = source.location if source.scheme != "hf" else f"hf:{source.location}"
    with LocalTree(label, paths) as tree:
        tree.check_unchanged(wanted.files)
        make = _convert if wanted.converted_to else _copy
        blobs = make(cache, wanted, tree, scratch, on_transfer)
    return ServedFiles(entry=blobs[0].name, blobs=blobs)


def _convert(
    cache: Cache, wanted: FileSet, tree: LocalTree, scratch: Path, on_transfer: OnTransfer
) -> list[Blob]:
    assert wanted.converted_to is not None
    conversion: Conversion | AdapterConversion
    if wanted.base_head_size:
        conversion = AdapterConversion(tree, wanted.base_head_size)
    else:
        conversion = Conversion(tree, wanted.converted_to)
    cache.space.need(conversion.size, f"converting {tree.label}")
    meter = Meter(f"converting {tree.label}", conversion.size, on_transfer)
    watch = cache.space.watch(f"converting {tree.label}")

    def wrote(count: int) -> None:
        watch(count)
        meter.add(count)

    with explained(cache.root):
        conversion.write(scratch, wrote)
    tree.check_unchanged(wanted.files)
    blob = cache.adopt(scratch, "model.gguf", meter.beat)
    meter.report()
    return [blob]


def _copy(
    cache: Cache, wanted: FileSet, tree: LocalTree, scratch: Path, on_transfer: OnTransfer
) -> list[Blob]:
    # A size and a time can be forged, so the content is checked again, on the files now open.
    for file in wanted.files:
        if wanted.format == "gguf":
            gguf_header.read_header(tree, file.name)
        else:
            weights_checkpoint.check_file(tree, file.name)
    size = sum(file.size for file in wanted.files)
    meter = Meter(f"copying {tree.label}", size, on_transfer)
    blobs, watch = [], cache.space.watch(f"a copy of {tree.label}")
    for file in wanted.files:
        with explained(cache.root), scratch.open("wb") as copy:
            for start in range(0, file.size, CHUNK):
                meter.add(copy.write(tree.read(file.name, start, CHUNK)))
                watch(CHUNK)
        tree.check_unchanged([file])
        blobs.append(cache.adopt(scratch, wanted.blob_name(file), meter.beat))
    meter.report()
    return blobs


def _handle(request: dict[str, Any], on_transfer: OnTransfer) -> object:
    cache = Cache(Path(request["cache"]))
    if request["do"] == "build":
        paths = {name: Path(path) for name, path in request["paths"].items()}
        wanted = FileSet.model_validate(request["files"])
        return build(cache, wanted, paths, Path(request["scratch"]), on_transfer).model_dump()
    if request["do"] == "refresh":
        return weights_examine.refreshed(cache, Weights.model_validate(request["weights"])).model_dump()
    examine = weights_examine.adapter if request["do"] == "adapter" else weights_examine.model
    return examine(cache, request["source"], Selection.model_validate(request["selection"])).model_dump()


if __name__ == "__main__":
    child.serve(_handle)
