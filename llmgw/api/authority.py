"""The certificate that clients need in order to trust the cluster's listeners."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.proto.base import Message

router = APIRouter(tags=["authority"])


class AuthorityView(Message):
    """The certificate of the cluster's authority, as PEM."""

    certificate: str


@router.get("/ca", dependencies=needs("user"))
async def show_authority(cluster: TheCluster) -> AuthorityView:
    """Give the certificate of the cluster's authority, as PEM."""
    return AuthorityView(certificate=cluster.authority.certificate)
