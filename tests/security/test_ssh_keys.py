import base64
import textwrap
from contextlib import suppress

import pytest
from cryptography.hazmat.primitives import serialization as s
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from hypothesis import given
from hypothesis import strategies as st

from llmgw.security import ssh_keys
from llmgw.util.errors import BadInput
from llmgw.util.text import decode


def public(key):
    return key.public_key().public_bytes(s.Encoding.OpenSSH, s.PublicFormat.OpenSSH).decode()


PRIVATE = ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32))
ONE, TWO = public(PRIVATE), public(ec.derive_private_key(7, ec.SECP256R1()))
FILE = f"{ONE} zoë@laptop\n{TWO}\n"
BLOCK = "\n".join(textwrap.wrap(ONE.split()[1], 30))


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode(),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.encode("utf-16-be"),
        FILE.replace("\n", "\r" * 30_000).encode(),
        f"\ufeff{ONE} zoë@laptop\n\ufeff{TWO}".encode(),
        f"# mine\n\n  {ONE.replace(' ', chr(160))}\tzoë@laptop \n{TWO}\n{ONE} again\n".encode(),
        f'---- BEGIN SSH2 PUBLIC KEY ----\nComment: "zoë@\\\nlaptop"\n{BLOCK}\n'
        f"---- END SSH2 PUBLIC KEY ----\n{TWO}".encode(),
    ],
    ids=range(7),
)
def test_files_as_people_save_them_give_the_same_keys(content):
    assert ssh_keys.parse(decode(content), "f") == [f"{ONE} zoë@laptop", TWO]


def test_a_comment_in_another_encoding_does_not_spoil_the_key():
    assert ssh_keys.parse(decode(FILE.encode("cp1252")), "f") == [f"{ONE} zo\ufffd@laptop", TWO]


@given(st.sampled_from([ONE, TWO]), st.integers(0, 103), st.binary(max_size=4), st.booleans())
def test_a_damaged_key_is_read_or_refused_in_words(key, place, damage, as_block):
    kind, body = key.split()
    blob = base64.b64decode(body)
    body = base64.b64encode(blob[:place] + damage + blob[place + 2 :]).decode()
    with suppress(BadInput):
        (read,) = ssh_keys.parse(
            f"---- BEGIN SSH2 PUBLIC KEY ----\n{body}" if as_block else f"{kind} {body}", "f"
        )
        assert s.load_ssh_public_key(read.encode())


def test_a_hardware_tokens_key_is_taken():
    parts = [b"sk-ssh-ed25519@openssh.com", PRIVATE.public_key().public_bytes_raw(), b"ssh:"]
    body = base64.b64encode(b"".join(len(part).to_bytes(4) + part for part in parts)).decode()
    assert ssh_keys.parse(f"sk-ssh-ed25519@openssh.com {body}", "f") == [f"sk-ssh-ed25519@openssh.com {body}"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            PRIVATE.private_bytes(s.Encoding.PEM, s.PrivateFormat.OpenSSH, s.NoEncryption()).decode(),
            "private",
        ),
        ("PuTTY-User-Key-File-3: ssh-ed25519\n", "private"),
        (f'{TWO}\ncommand="ls" {ONE}', "line 2: options"),
        (f"{ONE} me{TWO}", "two keys share"),
        (f"{ONE[:40]}\n{ONE[40:]}", "line 1: the key is cut short"),
        (f"ssh-rsa {ONE.split()[1]}", "damaged"),
        (f"ssh-dss {ONE.split()[1]}", "only Ed25519"),
        (public(rsa.generate_private_key(65537, 1024)), "2048 bits"),
        (f"ssh-ed25519-cert-v01@openssh.com {ONE.split()[1]}", "no certificate"),
        ("# nothing\n", "no ssh key"),
        ("#" * 2**17, "64 KiB"),
        ("\n".join(public(ed25519.Ed25519PrivateKey.generate()) for _ in range(33)), "may have 32"),
    ],
    ids=range(12),
)
def test_what_is_no_plain_public_key_is_refused_and_not_quoted(text, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        ssh_keys.parse(text, "f")
    assert text.split()[-1][:24] not in str(refusal.value).replace("ssh-ed25519", "")


@given(st.text())
def test_any_comment_leaves_one_printable_line_that_parses_to_itself(comment):
    (key,) = ssh_keys.parse(f"{ONE} " + comment.replace("\n", "").replace("\r", ""), "f")
    assert key.isprintable()
    assert ssh_keys.parse(key, "f") == [key]
