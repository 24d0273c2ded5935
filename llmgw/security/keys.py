"""Private keys, signing requests, and what can be read off a certificate."""

import hashlib
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import NameOID

from llmgw.security.identity import Identity, Role


def new_key() -> bytes:
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def signing_request(key: bytes, name: str) -> str:
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    request = (
        x509.CertificateSigningRequestBuilder().subject_name(subject).sign(load_key(key), hashes.SHA256())
    )
    return request.public_bytes(serialization.Encoding.PEM).decode()


def fingerprint(key: CertificatePublicKeyTypes) -> str:
    encoded = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def subject_field(subject: x509.Name, field: x509.ObjectIdentifier) -> str:
    values = subject.get_attributes_for_oid(field)
    return str(values[0].value) if len(values) == 1 else ""


CLOCK_SKEW = 3600.0
"""How far two clocks may differ before one of them counts as wrong."""
RANDOM_BITS = 96
"""Of a serial number. The bits above them are the time of issue, in seconds."""
UNDATED = b"undated"
"""The body of a request to renew, from a holder that can take a certificate with no start date."""


def issued_at(certificate: x509.Certificate) -> float:
    """Certificates are valid from 1970, so that no clock finds one too new. Release 0.1.0 dated them an hour back."""
    not_before = certificate.not_valid_before_utc.timestamp()
    return not_before + CLOCK_SKEW if not_before else float(certificate.serial_number >> RANDOM_BITS)


def is_due(issued: float, not_after: float, now: float) -> bool:
    """Whether to renew. Half way through its life leaves the other half for a server to be reachable in.

    Also if it was issued by a clock that was ahead, and so lasts too long.
    """
    return not issued - CLOCK_SKEW <= now < (issued + not_after) / 2


class Holder(NamedTuple):
    """What a certificate says of its holder: who it is, its key, and when it must renew."""

    identity: Identity
    key: CertificatePublicKeyTypes
    fingerprint: str
    issued_at: float
    not_after: float

    @classmethod
    def of(cls, pem: bytes) -> "Holder":
        certificate = x509.load_pem_x509_certificate(pem)
        role = Role(subject_field(certificate.subject, NameOID.ORGANIZATIONAL_UNIT_NAME))
        return cls(
            Identity(role, subject_field(certificate.subject, NameOID.COMMON_NAME)),
            certificate.public_key(),
            fingerprint(certificate.public_key()),
            issued_at(certificate),
            certificate.not_valid_after_utc.timestamp(),
        )

    def is_due(self, now: float) -> bool:
        return is_due(self.issued_at, self.not_after, now)
