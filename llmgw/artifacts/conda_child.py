"""The process in which rattler solves and installs."""

import asyncio
import errno
import json
import shutil
from pathlib import Path
from typing import Any, cast

import rattler
from rattler import exceptions

from llmgw.artifacts import child
from llmgw.artifacts.cache import Cache
from llmgw.proto.files import Blob, CondaLock, CondaPackage, OnTransfer
from llmgw.util.errors import BadInput, NotFound, Refused, Unavailable
from llmgw.util.linux import sync_file_system

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def _causes(error: Exception) -> str:
    return " ".join(str(error).split())[:600]


async def _solve(request: dict[str, Any]) -> CondaLock:
    specs, platform = request["specs"], request["platform"]
    system = {"__unix": "0", "__linux": "4.18", "__glibc": request["glibc"], "__cuda": request["cuda"]}
    try:
        records = await rattler.solve(
            [request["channel"]],
            [rattler.MatchSpec(spec, strict=False) for spec in specs],
            gateway=rattler.Gateway(Path(request["repodata"]), client=rattler.Client(timeout=120)),
            platforms=[platform, "noarch"],
            virtual_packages=[
                rattler.GenericVirtualPackage(
                    rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
                )
                for name, version in system.items()
                if version
            ],
        )
    except exceptions.InvalidMatchSpecError as error:
        raise BadInput(f"{specs} is not a list of conda packages: {_causes(error)}") from error
    except exceptions.SolverError as error:
        raise NotFound(
            f"conda-forge has no {', '.join(specs)} for {platform} with glibc {request['glibc']}: "
            f"{_causes(error)}"
        ) from error
    except exceptions.GatewayError as error:
        child.raise_disk_fault(str(error), Path(request["repodata"]), _DISK_FAULTS)
        raise Unavailable(
            f"cannot get conda-forge's index: {_causes(error)}; check the network and HTTPS_PROXY, "
            "or copy in a cache that `llmgw prefetch` filled"
        ) from error
    packages = []
    for record in records:
        fields = json.loads(record.to_json())
        for address in ("url", "channel", "fn"):
            fields.pop(address, None)
        blob = Blob(name=record.file_name, size=fields["size"], sha256=fields["sha256"])
        packages.append(CondaPackage(blob=blob, record=fields))
    return CondaLock(platform=platform, packages=packages)


def _record(package: CondaPackage, archive: Path) -> rattler.RepoDataRecord:
    fields = package.record
    record = rattler.PackageRecord(
        name=fields["name"],
        version=fields["version"],
        build=rattler.BuildString(fields["build"]),
        build_number=fields["build_number"],
        subdir=fields["subdir"],
        noarch=fields.get("noarch"),
        depends=fields.get("depends"),
        sha256=bytes.fromhex(package.blob.sha256),
        size=package.blob.size,
        python_site_packages_path=fields.get("python_site_packages_path"),
    )
    return rattler.RepoDataRecord(record, package.blob.name, archive.as_uri(), archive.parent.as_uri())


async def _install(request: dict[str, Any]) -> None:
    cache, prefix = Cache(Path(request["cache"])), Path(request["prefix"])
    lock = CondaLock.model_validate(request["lock"])
    # rattler tells an archive's format by its name, which a blob lacks.
    archives = prefix / ".archives"
    archives.mkdir()
    for package in lock.packages:
        (archives / package.blob.name).symlink_to(cache.path(package.blob.sha256))
    try:
        await rattler.install(
            [_record(package, archives / package.blob.name) for package in lock.packages],
            prefix,
            # Validated, because a copy of the cache can have been damaged or have lost its links.
            package_cache=rattler.PackageCache.new_layered(
                [cache.folder("unpacked", lock.platform)], validation_mode=rattler.ValidationMode.full()
            ),
            platform=rattler.Subdir(cast(Any, lock.platform)),
            execute_link_scripts=False,
            show_progress=False,
        )
    except (exceptions.InstallerError, exceptions.IoError) as error:
        fuller = min(cache.root, prefix, key=lambda place: shutil.disk_usage(place).free)
        child.raise_disk_fault(str(error), fuller, _DISK_FAULTS)
        raise Refused(f"cannot install into {prefix}: {_causes(error)}") from error
    shutil.rmtree(archives)
    # Otherwise a power cut could leave the mark of a whole install on files that never reached the disk.
    sync_file_system(prefix)


def _handle(request: dict[str, Any], _: OnTransfer) -> object:
    if request["do"] == "locate":
        return rattler.Channel(request["channel"]).base_url.rstrip("/")
    if request["do"] == "solve":
        return asyncio.run(_solve(request)).model_dump()
    return asyncio.run(_install(request))


if __name__ == "__main__":
    child.serve(_handle)
