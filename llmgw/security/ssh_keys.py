"""People's public ssh keys, from files as they save them to lines that are safe in `authorized_keys`."""

import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import cast

from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey

from llmgw.util.errors import BadInput

# asyncssh names DSA as it loads, and `cryptography` would warn the user of that.
warnings.filterwarnings("ignore", "DSA is deprecated", module=r"asyncssh\.")

MAX_BYTES = 64 * 2**10
MAX_KEYS = 32

_KINDS = (
    "ssh-ed25519",
    "ssh-rsa",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "sk-ssh-ed25519@openssh.com",
    "sk-ecdsa-sha2-nistp256@openssh.com",
)
_ANY_KIND = re.compile(r"(?:ssh|ecdsa|sk)-[a-z0-9@.-]+\s+AAAA")
_OTHER_KIND = "only Ed25519, ECDSA and RSA keys are taken, and no certificate; use `ssh-keygen`"
_BEGIN, _END = "---- BEGIN SSH2 PUBLIC KEY ----", "---- END SSH2 PUBLIC KEY ----"


def parse(text: str, source: str) -> list[str]:
    """Each key as `KIND BASE64 COMMENT`. Errors never quote the text, which may be a secret."""
    if len(text) > MAX_BYTES:
        raise BadInput(f"{source} is larger than {MAX_BYTES // 2**10} KiB, the limit for a file of ssh keys")
    if re.search(r"BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File", text):
        raise BadInput(f"{source} holds a private key; give the public one, whose file usually ends in .pub")
    keys = []
    for number, entry in _entries(text):
        try:
            keys.append(_normalised(entry))
        except BadInput as error:
            raise BadInput(f"{source}, line {number}: {error}") from None
    if not keys:
        raise BadInput(f"{source} holds no ssh key; give a file such as ~/.ssh/id_ed25519.pub")
    return distinct(keys)


def distinct(keys: Iterable[str]) -> list[str]:
    found: dict[str, str] = {}
    for key in keys:
        found.setdefault(key.split()[1], key)
    if len(found) > MAX_KEYS:
        raise BadInput(f"that is {len(found)} ssh keys, and an account may have {MAX_KEYS}; leave some out")
    return list(found.values())


def _entries(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is no comment, or block of RFC 4716, with the number of its first line."""
    # Files joined with `cat` have a byte order mark before each key.
    lines = enumerate((" ".join(line.lstrip("\ufeff").split()) for line in re.split("\r\n|\r|\n", text)), 1)
    for number, line in lines:
        if line == _BEGIN:
            block = takewhile(lambda each: each != _END, (rest for _, rest in lines if rest))
            yield number, "\n".join([_BEGIN, *block, _END])
        elif line and not line.startswith("#"):
            yield number, line


def _normalised(entry: str) -> str:
    # Slow to import, and most processes that load this module never see a key.
    import asyncssh

    if entry.split()[0] not in _KINDS and not entry.startswith(_BEGIN):
        if _ANY_KIND.match(entry):
            raise BadInput(_OTHER_KIND)
        if _ANY_KIND.search(entry):
            raise BadInput("options or other text stand before the key; start the line with the key's type")
        raise BadInput("this is not a public ssh key; write one a line, such as `ssh-ed25519 AAAA... name`")
    try:
        key = asyncssh.import_public_key(entry.encode(errors="replace"))
    except (ValueError, OverflowError):
        raise BadInput("the key is cut short or damaged; copy it again, all on one line") from None
    if key.get_algorithm() not in _KINDS:
        raise BadInput(_OTHER_KIND)
    if key.get_algorithm() == "ssh-rsa" and (bits := cast(RSAPublicKey, key.pyca_key).key_size) < 2048:
        raise BadInput(f"an RSA key needs 2048 bits, and this has {bits}; make one with `ssh-keygen`")
    comment = "".join(filter(str.isprintable, key.get_comment(errors="replace") or ""))
    if _ANY_KIND.search(comment):
        raise BadInput("two keys share this line; put each on its own")
    key.set_comment(" ".join(comment.split())[:200])
    return key.export_public_key().decode().strip()
