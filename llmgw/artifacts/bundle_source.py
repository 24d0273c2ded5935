"""What the running llmgw is made of, be it a checkout, an installed wheel or a bundle."""

import hashlib
import re
from importlib import metadata
from pathlib import Path

import llmgw
from llmgw.util.errors import Refused
from llmgw.util.files import explained

SITE = "lib/python3.12/site-packages"
PACKAGE = Path(llmgw.__file__).parent

_REQUIREMENT = re.compile(r"\s*([\w.-]+)\s*(?:\[([^]]*)\])?")
_EXTRA = re.compile(r"""\bextra\s*==\s*["']([^"']+)""")

_LAUNCHER = """\
#!/bin/sh
# By the real folder, so that a running llmgw keeps its own release when a link is switched to another.
real=$(readlink -f -- "$0") || exit
exec "${real%/*}/python" -I -m llmgw "$@"
"""

_STARTUP = '''\
"""Fits the bundle's Python to the machine that it was unpacked on."""

import os
import sys

if sys.flags.isolated:
    # Or they would reach the Pythons that this one starts.
    for name in [name for name in os.environ if name.startswith("PYTHON")]:
        del os.environ[name]

# OpenSSL knows only the place that it was built for. The machine's store comes first: it has the site's CAs.
if not os.environ.get("SSL_CERT_FILE") and not os.environ.get("SSL_CERT_DIR"):
    for store in (
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/tls/certs/ca-bundle.crt",
        "/etc/ssl/ca-bundle.pem",
        os.path.join(sys.base_prefix, "ssl", "cacert.pem"),
    ):
        if os.path.isfile(store) and os.path.getsize(store):
            os.environ["SSL_CERT_FILE"] = store
            break
'''


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def _requirements(distribution: metadata.Distribution, extra: str = "") -> list[str]:
    return [
        requirement
        for requirement in distribution.requires or []
        if extra in ([_normal(name) for name in _EXTRA.findall(requirement)] or [""])
    ]


def _own_requirements() -> list[str]:
    try:
        return sorted(_requirements(metadata.distribution("llmgw")))
    except metadata.PackageNotFoundError:
        raise Refused(
            "this llmgw is not installed, so its dependencies are unknown; run `make env` in its checkout"
        ) from None


def dependencies() -> dict[str, list[str]]:
    """What llmgw requires, and the installed version of all that this leads to.

    Markers are left for uv to judge, since the bundle's Python and architecture need not be these.
    """
    required = _own_requirements()
    pending, seen, pins = list(required), set(), set()
    while pending:
        if not (match := _REQUIREMENT.match(pending.pop())):
            continue
        name = _normal(match[1])
        for extra in {"", *map(_normal, (match[2] or "").split(","))}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                for distribution in list(metadata.distributions(name=name))[:1]:
                    pins.add(f"{name}=={distribution.version}")
                    pending += _requirements(distribution, extra)
    return {"required": required, "pins": sorted(pins)}


def files() -> dict[str, bytes]:
    """All of a bundle that is not its base, by path."""
    about = ["Metadata-Version: 2.1", "Name: llmgw", f"Version: {llmgw.__version__}"]
    about += [f"Requires-Dist: {requirement}" for requirement in _own_requirements()]
    found = {
        "bin/llmgw": _LAUNCHER.encode(),
        # Turns the user's site-packages off with no variable, which engines would inherit.
        "pyvenv.cfg": b"include-system-site-packages = false\n",
        f"{SITE}/sitecustomize.py": _STARTUP.encode(),
        f"{SITE}/llmgw-{llmgw.__version__}.dist-info/METADATA": "\n".join([*about, ""]).encode(),
    }
    with explained(PACKAGE):
        for path in sorted(PACKAGE.rglob("*")):
            inner = path.relative_to(PACKAGE)
            if not any(part.startswith((".", "__pycache__")) for part in inner.parts) and path.is_file():
                found[f"{SITE}/llmgw/{inner}"] = path.read_bytes()
    return found


def digest(contents: dict[str, bytes] | None = None) -> str:
    total = hashlib.sha256()
    for name, content in (contents or files()).items():
        total.update(b"%s\0%d\0%s" % (name.encode(), len(content), content))
    return total.hexdigest()
