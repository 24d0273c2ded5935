"""`llmgw prefetch`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llmgw.cli.config import ConfigOption, JsonOption, PlainOption, load_config, read_file_or_stdin
from llmgw.cli.output import say, show_json
from llmgw.util.errors import BadInput, LlmgwError, Refused

if TYPE_CHECKING:
    from llmgw.config.server import ServerConfig
    from llmgw.proto.installs import Target
    from llmgw.proto.models import ModelSpec
    from llmgw.proto.weights import Weights

_PLATFORMS = {
    "linux-64": ("x86-64", "x86_64", "amd64", "linux/amd64", "linux-x86_64"),
    "linux-aarch64": ("aarch64", "arm64", "linux/arm64"),
}


def _platform(given: str) -> str:
    for name, spellings in _PLATFORMS.items():
        if given.lower() in (name, *spellings):
            return name
    raise BadInput(f"--platform is {' or '.join(_PLATFORMS)}, not {given!r}")


def _targets(settings: "ServerConfig", asked: list[str], platforms: list[str], glibc: str) -> list["Target"]:
    """Each build in every version that the configuration names, and llama.cpp for the CPU."""
    from llmgw.artifacts.conda import DEFAULT_GLIBC
    from llmgw.config.server import EngineSettings
    from llmgw.engines.builds import version_of
    from llmgw.engines.packages import CondaPackage
    from llmgw.engines.registry import ENGINES
    from llmgw.proto.installs import Target
    from llmgw.proto.names import BUILDS, engine_named

    if not re.fullmatch(r"2\.[0-9]{2}", glibc):
        raise BadInput(f"--glibc is a version such as 2.35, not {glibc!r}; `ldd --version` shows a node's")
    known = [f"{name}:{build}" for name, engine in ENGINES.items() for build in engine.builds.PUBLISHED]
    targets = []
    for given in ["llamacpp:cpu", *asked]:
        name, _, build = given.partition(":")
        if (engine := engine_named(name)) is None or f"{engine}:{build}" not in known:
            raise BadInput(f"--engine is one of {', '.join(known)}, not {given!r}")
        chosen = settings.engines.get(engine, EngineSettings())
        overrides = [each for each in chosen.by_gpu_class.values() if each not in BUILDS[engine]]
        for named in [chosen.version, *(overrides if build != "cpu" else [])]:
            version = version_of(engine, build, named)
            from_conda = isinstance(ENGINES[engine].builds.packages(version, build), CondaPackage)
            oldest = DEFAULT_GLIBC if from_conda else glibc
            targets += [
                Target(engine=engine, version=version, build=build, platform=platform, glibc=oldest)
                for platform in platforms
            ]
    return list(dict.fromkeys(targets))


def _engines(settings: "ServerConfig", spec: "ModelSpec", weights: "Weights") -> list[str]:
    """The engines that a model's files are fetched for. Refuses a model that none of them could load."""
    from llmgw.engines import loadable
    from llmgw.engines.profiles import engines_for

    named = [spec.engine] if spec.engine else [profile.engine for profile in spec.profiles]
    reasons: dict[str, str | None] = {}
    for engine in named or engines_for(weights):
        chosen = settings.engines.get(engine)
        versions = [chosen.version] if chosen and chosen.version else []
        # The nodes may have a llama.cpp of their own, and a GGUF file is the same for every build.
        reasons[engine] = loadable.refusal(
            engine, spec, weights, ["unknown"] if engine == "llamacpp" else versions
        )
    if all(reasons.values()):
        raise Refused(f"{spec.name}: {next(iter(reasons.values()))}")
    return [engine for engine, why in reasons.items() if why is None]


def prefetch(
    file: Annotated[
        Path | None,
        typer.Option(
            "--file", "-f", metavar="FILE", help="A models.yaml. Default: the model that `up` serves."
        ),
    ] = None,
    platform: Annotated[
        list[str] | None,
        typer.Option(
            help="The nodes' platform: linux-64 or linux-aarch64. Repeatable. Default: this machine's."
        ),
    ] = None,
    builds: Annotated[
        list[str] | None,
        typer.Option(
            "--engine",
            metavar="ENGINE:BUILD",
            help="A build for GPUs: vllm:cu13, vllm:cu129, sglang:cu13, llamacpp:cuda130 or llamacpp:cuda129. "
            "Repeatable.",
        ),
    ] = None,
    glibc: Annotated[
        str, typer.Option(metavar="VERSION", help="The oldest glibc of the nodes that get vLLM or SGLang.")
    ] = "2.34",
    with_bundle: Annotated[
        bool,
        typer.Option("--bundle/--no-bundle", help="What `node add` installs: llmgw and the node exporter."),
    ] = True,
    releases: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write the bundles to this folder, for `node add --releases`."),
    ] = None,
    container_digests: Annotated[
        list[str] | None,
        typer.Option(
            "--sha256",
            metavar="FILE=DIGEST",
            help="Also enroot and pyxis, as `ctl slurm containers on` takes them. Repeatable.",
        ),
    ] = None,
    config: ConfigOption = None,
    plain: PlainOption = False,
    as_json: JsonOption = False,
) -> None:
    """Fill the cache, so that a cluster needs no internet: Temporal, node bundle, engines and weights."""
    from llmgw.artifacts import bundle, bundle_releases, conda, containers, engine_packages, exporter, weights
    from llmgw.artifacts.cache import Cache, default_root
    from llmgw.cli.follow import transfers
    from llmgw.cli.local import MODEL
    from llmgw.engines.registry import ENGINES
    from llmgw.proto.desired import FileWithModels
    from llmgw.proto.models import ModelSpec
    from llmgw.server.embedded import process as temporal
    from llmgw.util.files import explained

    if releases and not with_bundle:
        raise BadInput("--releases writes bundles, so it cannot go with --no-bundle")
    platforms = list(dict.fromkeys(_platform(each) for each in platform or [conda.host_platform()]))
    settings = load_config(config)
    targets = _targets(settings, builds or [], platforms, glibc)
    digests = {name: digest for name, _, digest in (each.partition("=") for each in container_digests or [])}
    kinds = containers.kinds(digests) if digests else []
    specs = read_file_or_stdin(file, FileWithModels).models if file else [ModelSpec.model_validate(MODEL)]
    cache = Cache(default_root(settings.cache_dir))
    # First, so that a misspelt model is refused before anything large is downloaded.
    pinned = [(spec, weights.pin_model(cache, spec, say)) for spec in specs if spec.source]
    wanted = [(model, _engines(settings, spec, model)) for spec, model in pinned]
    if releases:
        with explained(releases):
            releases.mkdir(parents=True, exist_ok=True)
    with transfers("Temporal", plain=plain) as tell:
        temporal.fetch(cache, tell)
    fetched = [f"Temporal {temporal.VERSION}"]
    warnings = []
    for each in platforms if with_bundle else []:
        with transfers(f"node bundle for {each}", plain=plain) as tell:
            built = bundle.build(cache, each, tell)
        fetched.append(f"node bundle {built.release} for {each}")
        if releases:
            bundle_releases.publish(cache, built, each, releases)
        title = f"node exporter {exporter.VERSION} for {each}"
        try:
            with transfers(title, plain=plain) as tell:
                exporter.fetch(cache, each, settings.github, tell, retry_now=True)
            fetched.append(title)
        except LlmgwError as error:
            warnings.append(f"no {title}, so nodes will try their distribution's: {error}")
            say(f"warning: {warnings[-1]}")
    for each, family in kinds:
        fetched.append(f"enroot ({family}) and pyxis for {each}")
        with transfers(fetched[-1], plain=plain) as tell:
            containers.fetch(cache, settings.github, each, family, digests, tell)
    for target in targets:
        with transfers(f"{target} for {target.platform}", plain=plain) as tell:
            version = engine_packages.fetch(cache, settings, target, tell).version
        name = ENGINES[target.engine].title
        build = "" if target.build == "cpu" else f" ({target.build})"
        fetched.append(f"{name} {version}{build} for {target.platform}")
    for model, engines in wanted:
        fetched.append(model.source)
        with transfers(model.source, plain=plain) as tell:
            for engine in engines:
                weights.prepare(cache, model, tell, engine)
    if as_json:
        show_json({"cache": str(cache.root), "fetched": fetched, "warnings": warnings})
    else:
        say("\n  ".join([f"The cache in {cache.root} holds:", *fetched]))
        if releases:
            say(f"The bundles are in {releases} too, for `llmgw node add --releases`.")
