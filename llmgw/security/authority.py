"""The cluster's certificate authority."""

import secrets
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from llmgw.proto.agent_api import Certificates
from llmgw.security import keys
from llmgw.security.identity import SERVER_NAME, Identity, Role, node_tls_name
from llmgw.util.errors import BadInput
from llmgw.util.files import private_dir, write_atomic

AUTHORITY_LIFE = 20 * 365 * 86400.0
_SURELY_PAST = datetime(2026, 1, 1, tzinfo=UTC).timestamp()


def requested_key(csr: str, name: str) -> CertificatePublicKeyTypes:
    """The key of a signing request. Nothing else that it asks for reaches the certificate."""
    try:
        request = x509.load_pem_x509_csr(csr.encode())
    except ValueError:
        raise BadInput("the signing request is not PEM") from None
    key = request.public_key()
    if not request.is_signature_valid or not isinstance(key, ec.EllipticCurvePublicKey):
        raise BadInput("the signing request must be signed by its own elliptic-curve key")
    asked = keys.subject_field(request.subject, NameOID.COMMON_NAME)
    if asked != name:
        raise BadInput(
            f"the signing request is for {asked!r}, but the node is {name!r}; they must be the same"
        )
    return key


def _long_life() -> float:
    """For what is never renewed, and so must outlast a clock that woke up in 1970."""
    return AUTHORITY_LIFE + max(_SURELY_PAST - time.time(), 0.0)


def _builder(
    subject: x509.Name, key: CertificatePublicKeyTypes, life: float, valid_from: float = 0.0
) -> x509.CertificateBuilder:
    now = time.time()
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(int(now) << keys.RANDOM_BITS | secrets.randbits(keys.RANDOM_BITS))
        .not_valid_before(datetime.fromtimestamp(valid_from, UTC))
        .not_valid_after(datetime.fromtimestamp(now + life, UTC))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


class Authority:
    """Issues the certificates of the cluster's servers, gateways, nodes and listeners."""

    def __init__(self, folder: Path) -> None:
        """Opens the authority in `folder`, and makes one if there is none."""
        file = private_dir(folder) / "ca.pem"
        if not file.exists():
            write_atomic(file, self._create())
        content = file.read_bytes()
        self._key = keys.load_key(content)
        self._certificate = x509.load_pem_x509_certificate(content)

    @property
    def expires_at(self) -> float:
        return self._certificate.not_valid_after_utc.timestamp()

    @staticmethod
    def _create() -> bytes:
        pem = keys.new_key()
        key = keys.load_key(pem)
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"llmgw cluster {secrets.token_hex(4)}")])
        certificate = (
            _builder(name, key.public_key(), _long_life())
            .issuer_name(name)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(signs_certificates=True), critical=True)
            .sign(key, hashes.SHA256())
        )
        return pem + _pem(certificate).encode()

    def issue(
        self, identity: Identity, key: CertificatePublicKeyTypes, life: float, valid_from: float = 0.0
    ) -> Certificates:
        return Certificates(
            authority=self.certificate,
            certificate=self._sign(identity, key, life, valid_from),
            renewal=self._sign(Identity(Role.RENEWAL, identity.name), key, _long_life()),
        )

    @property
    def certificate(self) -> str:
        return _pem(self._certificate)

    def has_signed(self, certificate: x509.Certificate) -> bool:
        try:
            certificate.verify_directly_issued_by(self._certificate)
        except (ValueError, TypeError, InvalidSignature):
            return False
        return True

    def issue_for_listener(
        self, names: Sequence[x509.GeneralName], key: CertificatePublicKeyTypes, life: float
    ) -> str:
        """For a port that clients call. It has no role and no client use, so it is nobody inside the cluster."""
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "llmgw listener")])
        return self._sign_leaf(_builder(subject, key, life), names, [ExtendedKeyUsageOID.SERVER_AUTH])

    def _sign(
        self, identity: Identity, key: CertificatePublicKeyTypes, life: float, valid_from: float = 0.0
    ) -> str:
        subject = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, identity.role.value),
                x509.NameAttribute(NameOID.COMMON_NAME, identity.name),
            ]
        )
        names, purposes = [], [ExtendedKeyUsageOID.CLIENT_AUTH]
        if identity.role in (Role.SERVER, Role.NODE):
            names = [
                x509.DNSName(SERVER_NAME if identity.role == Role.SERVER else node_tls_name(identity.name))
            ]
            purposes.append(ExtendedKeyUsageOID.SERVER_AUTH)
        return self._sign_leaf(_builder(subject, key, life, valid_from), names, purposes)

    def _sign_leaf(
        self,
        builder: x509.CertificateBuilder,
        names: Sequence[x509.GeneralName],
        purposes: list[x509.ObjectIdentifier],
    ) -> str:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = (
            builder.issuer_name(self._certificate.subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(issuer, critical=False)
        )
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        return _pem(builder.sign(self._key, hashes.SHA256()))
