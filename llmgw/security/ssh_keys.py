"""People's public ssh keys, from files as they save them to lines that are safe in `authorized_keys`."""

import base64
import codecs
import re
from collections.abc import Iterable, Iterator

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from llmgw.util.errors import BadInput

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
_BEGIN, _END = "---- BEGIN SSH2 PUBLIC KEY ----", "---- END SSH2 PUBLIC KEY ----"


def decode(content: bytes) -> str:
    """PowerShell's `>` writes UTF-16. Only a comment can hold anything but ASCII."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if content[:2].count(0) == 1:
        return content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def parse(text: str, source: str) -> list[str]:
    """Each key as `KIND BASE64 COMMENT`. Errors never quote the text, which may be a secret."""
    if len(text) > MAX_BYTES:
        raise BadInput(f"{source} is larger than {MAX_BYTES // 2**10} KiB, the limit for a file of ssh keys")
    if re.search(r"BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File", text):
        raise BadInput(f"{source} holds a private key; give the public one, whose file usually ends in .pub")
    keys = []
    for number, line in _lines(text):
        try:
            keys.append(_normalised(line))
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


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Files joined with `cat` have a byte order mark before each key.
    plain = re.sub("[\ufeff\u200b\x1a]", "", text)
    lines = enumerate((line.strip() for line in re.split(r"\r*\n|\r", plain)), 1)
    for number, line in lines:
        if line == _BEGIN:
            yield number, _from_block(rest for _, rest in lines)
        elif line and not line.startswith("#"):
            yield number, line


def _from_block(lines: Iterator[str]) -> str:
    """RFC 4716, which is what PuTTYgen's "Save public key" writes."""
    block = "\n".join(iter(lambda: next(lines, _END), _END)).replace("\\\n", "").split("\n")
    body = "".join(line for line in block if ":" not in line)
    comment = next((line[8:].strip(' "') for line in block if line.lower().startswith("comment:")), "")
    try:
        blob = base64.b64decode(body)
    except ValueError:
        return body
    return f"{blob[4 : 4 + int.from_bytes(blob[:4])].decode(errors='replace')} {body} {comment}"


def _normalised(line: str) -> str:
    kind, body, comment = [*line.split(None, 2), "", "", ""][:3]
    if kind not in _KINDS:
        if _ANY_KIND.match(line):
            raise BadInput("only Ed25519, ECDSA and RSA keys are taken, and no certificate; use `ssh-keygen`")
        if _ANY_KIND.search(line):
            raise BadInput("options or other text stand before the key; start the line with the key's type")
        raise BadInput("this is not a public ssh key; write one a line, such as `ssh-ed25519 AAAA... name`")
    if _ANY_KIND.search(comment):
        raise BadInput("two keys share this line; put each on its own")
    try:
        blob = base64.b64decode(body + "=" * (-len(body) % 4), validate=True)
        body = base64.b64encode(blob).decode()
        key = load_ssh_public_key(f"{kind} {body}".encode())
    except (ValueError, UnsupportedAlgorithm, NotImplementedError):
        raise BadInput("the key is cut short or damaged; copy it again, all on one line") from None
    if isinstance(key, RSAPublicKey) and key.key_size < 2048:
        raise BadInput(f"an RSA key needs 2048 bits, and this has {key.key_size}; make one with `ssh-keygen`")
    words = ("".join(filter(str.isprintable, word)) for word in comment.split())
    comment = " ".join(filter(None, words))[:200]
    return f"{kind} {body} {comment}".strip()
