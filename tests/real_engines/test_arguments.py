"""Every command line that llmgw derives, before the real engine's own argument parser."""

import itertools
import json
import shlex
import subprocess

import pytest

from llmgw.artifacts import conda, weights
from llmgw.artifacts.cache import Cache
from llmgw.engines.estimate import as_launched
from llmgw.engines.families import FAMILIES
from llmgw.engines.launch import Setting
from llmgw.engines.registry import ENGINES
from llmgw.proto.calls import Rendezvous, ShardSpec
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import SourceFile, Weights
from tests.support.cluster import EMBED
from tests.support.real_engines import arguments, checkpoints, tool_caller

HOPPER, BLACKWELL = "9.0", "10.0"
NOWHERE = "/no/such/checkpoint"
"""With no files to read, an engine only parses."""
QUANTIZATIONS = [
    "",
    "fp8",
    "nvfp4",
    "modelopt",
    "mixed_precision",
    "compressed-tensors",
    "mxfp4",
    "mxfp8",
    "awq",
]
PARALLEL = {
    "vllm": [
        {"gpus": 4, "args": ["--data-parallel-size", "4", "--enable-expert-parallel"]},
        {"gpus": 4, "args": ["-dp", "2", "-tp", "2"]},
        {"gpus": 4, "nodes": 2, "args": ["--data-parallel-size", "8", "--enable-expert-parallel"]},
        {"gpus": 4, "nodes": 2, "args": ["--data-parallel-size", "2"]},
        {"gpus": 4, "nodes": 2, "args": ["--tensor-parallel-size", "8"]},
    ],
    "sglang": [
        {"gpus": 4, "args": ["--dp-size", "2"]},
        {"gpus": 4, "args": ["--ep-size", "4"]},
        {"gpus": 4, "args": ["--dp-size", "4", "--enable-dp-attention"]},
        {"gpus": 4, "nodes": 2, "args": ["--dp-size", "8", "--enable-dp-attention", "--ep-size", "8"]},
        {"gpus": 4, "nodes": 2, "args": ["--tp-size", "8"]},
    ],
}


def launches_for(engine, pinned, folder, *, capability=HOPPER, adapters=None, profile=None, **settings):
    """The launch of each rank, made as the server and the node make it."""
    # SGLang would read what follows the colon as the name of an adapter.
    spec = ModelSpec(name="a/b:c", source=pinned.source, engine=engine, **settings)
    profile = Profile(engine=engine, **profile or {})
    command = ENGINES[engine].command
    command.check(spec, profile)
    profile = as_launched(spec, pinned, profile, capability)
    meeting = Rendezvous(host="127.0.0.1", port=61000, own_address="127.0.0.2")
    setting = Setting(
        program=engine,
        weights=str(folder),
        home="/home",
        projector=f"{folder}.mmproj" if pinned.projector else None,
        lora_adapters=adapters or {},
        gpu_size=80 * 2**30,
        port=61000,
    )
    for rank in range(profile.nodes):
        shard = ShardSpec(
            replica="r1",
            node="n1",
            model=spec.name,
            task=pinned.task,
            context=pinned.shape.max_context if pinned.shape else 4096,
            context_checked=pinned.shape is not None,
            profile=profile,
            gpus=list(range(profile.gpu_count)),
            rank=rank,
            rendezvous=meeting if profile.nodes > 1 else None,
            load_timeout=1,
            backoff=1,
            finish_streams=1,
        )
        yield command.launch(shard, setting)


def command_of(launch):
    if launch.share_of_free:
        return (*launch.command, launch.share_of_free[0], "0.25")
    return tuple(launch.command)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A checkpoint that can be divided among GPUs in every way. Its weights are never loaded."""
    folder = tool_caller.write(tmp_path_factory.mktemp("experts") / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 4}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 8}
    config |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    # As Qwen's makers say to lengthen a model. Neither engine would take the longer context by itself.
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def of_real_checkpoints(engine, cache, experts, adapter):
    """For these the engine builds its whole configuration."""
    pinned = weights.pin(cache, f"file:{experts}")
    profiles = [{}, {"gpu_memory": "9GiB"}, {"slots": 1}, {"gpus": 8}, {"gpus": 4, "nodes": 2}]
    for profile in profiles + PARALLEL[engine]:
        yield from launches_for(engine, pinned, experts, profile=profile)
    yield from launches_for(engine, pinned, experts, capability=BLACKWELL)
    yield from launches_for(engine, pinned, experts, trust_remote_code=True)
    yield from launches_for(engine, pinned, experts, tool_parser="none", reasoning_parser="none")
    for count in (1, 20):
        names = [f"org/adapter:{number}" for number in range(count)]
        spec = ModelSpec(name="m", source=f"file:{experts}", adapters=dict.fromkeys(names, f"file:{adapter}"))
        paths = dict.fromkeys(names, str(adapter))
        yield from launches_for(engine, weights.pin_model(cache, spec), experts, adapters=paths)
    for source in (EMBED, checkpoints.RERANKER):
        for profile in ({}, {"gpu_memory": "2GiB"}):
            yield from launches_for(
                engine, weights.pin(cache, source), checkpoints.download(source), profile=profile
            )


def of_every_family(engine, cache, experts):
    """Each parser that llmgw may name, and each kernel."""
    pinned, catalog = weights.pin(cache, f"file:{experts}"), ENGINES[engine].parsers.CATALOG
    for tool, reasoning in catalog.by_family.values():
        yield from launches_for(engine, pinned, NOWHERE, tool_parser=tool, reasoning_parser=reasoning)
    for tool in catalog.tool_parsers:
        yield from launches_for(engine, pinned, NOWHERE, tool_parser=tool)
    for reasoning in catalog.reasoning_parsers:
        yield from launches_for(engine, pinned, NOWHERE, reasoning_parser=reasoning)
    architectures = [name for family in FAMILIES for name in family.architectures]
    for name in architectures:
        yield from launches_for(engine, like(pinned, name), NOWHERE)
    for name, quantization, latent in itertools.product(architectures, QUANTIZATIONS, (0, 320, 576, 704)):
        model = like(pinned, name, quantization=quantization, latent_size=latent)
        plain = {"tool_parser": "none", "reasoning_parser": "none"}
        yield from launches_for(engine, model, NOWHERE, capability=BLACKWELL, **plain)
    yield from launches_for(engine, pinned.model_copy(update={"mistral_format": True}), NOWHERE)


def like(pinned, architecture, **figures):
    shape = pinned.shape.model_copy(update={"architecture": architecture, **figures})
    return pinned.model_copy(update={"shape": shape, "classes": [architecture]})


def test_the_engine_takes_every_command_line_and_no_wrong_one(engine, shared_cache, experts, tmp_path):
    """In one test, since the engine takes many seconds to import."""
    cache, adapter = Cache(shared_cache), tool_caller.write_adapter(tmp_path / "adapter")
    derived = [
        *of_real_checkpoints(engine, cache, experts, adapter),
        *of_every_family(engine, cache, experts),
    ]
    right = [list(command) for command in dict.fromkeys(map(command_of, derived))]
    env = {name: value for name, value in derived[0].env.items() if name.startswith(engine.upper())}
    mistakes = [
        ["--no-such-flag"],
        ["--tool-call-parser", "no-such-parser"],
        ["--reasoning-parser", "no-such-parser"],
        ["--tensor-parallel-size", "3", "--nnodes", "2"],
    ]
    wrong = [right[0] + mistake for mistake in mistakes]

    refusals = arguments.refusals(engine, right + wrong, env)
    refused = [f"{shlex.join(line)}\n    {why}" for line, why in zip(right, refusals, strict=False) if why]
    assert not refused, "\n".join(refused)
    assert None not in refusals[len(right) :]
    print(f"{engine} took {len(right)} command lines")


@pytest.mark.real
def test_llama_server_takes_every_command_line_and_no_wrong_one(shared_cache):
    builds = ENGINES["llamacpp"].builds
    package = builds.packages(builds.default_version("cpu"), "cpu")
    server = conda.tool(Cache(shared_cache), [package.spec], lambda _: None) / builds.PROGRAM

    def complaint(launch, *more):
        """It reads its flags in order, and exits at this last one."""
        ran = subprocess.run(
            [server, *launch.command[1:], *more, "--version"], capture_output=True, text=True, env={}
        )
        return ran.returncode and ran.stderr

    model = Weights(source="file:/model.gguf", format="gguf")
    seeing = model.model_copy(update={"projector": SourceFile(name="mmproj.gguf", size=1)})
    models = [model, seeing, *(model.model_copy(update={"task": task}) for task in ("embed", "rerank"))]
    profiles = [{}, {"gpus": 2}, {"gpu_memory": "4GiB"}, {"slots": 1}]
    launches = [
        launch
        for pinned, profile in itertools.product(models, profiles)
        for launch in launches_for("llamacpp", pinned, NOWHERE, profile=profile)
    ]
    adapters = {"one": "/plain.gguf", "two": "/with a space.gguf"}
    launches += launches_for("llamacpp", model, NOWHERE, adapters=adapters)
    launches += launches_for("llamacpp", model, NOWHERE, tool_parser="none", reasoning_parser="none")
    assert [said for said in map(complaint, launches) if said] == []
    assert "--no-such-flag" in complaint(launches[0], "--no-such-flag")
