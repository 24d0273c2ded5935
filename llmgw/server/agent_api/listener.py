"""Renews the certificate that a gateway on another machine shows its clients."""

import grpc
from cryptography import x509

from llmgw.control.cluster import Cluster
from llmgw.security import listeners
from llmgw.security.identity import Role
from llmgw.server.agent_api.guard import Context, Guard


class ListenerRenewal:
    """Renews the certificate that a gateway shows its clients."""

    def __init__(self, cluster: Cluster, guard: Guard) -> None:
        self._cluster = cluster
        self._guard = guard

    async def renew(self, present: bytes, context: Context) -> bytes:
        """The names are those that the authority once signed for the caller's own key."""
        holder, authority = await self._guard.admit(context, Role.GATEWAY), self._cluster.authority
        try:
            certificate = x509.load_pem_x509_certificate(present)
            names = listeners.names_in(certificate)
        except (ValueError, x509.ExtensionNotFound):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "this is not a listener's certificate")
        if not authority.has_signed(certificate) or certificate.public_key() != holder.key:
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED,
                "the cluster did not issue this certificate to this gateway; run `llmgw server issue-gateway` again",
            )
        life = self._cluster.config.timings.certificate_life
        return authority.issue_for_listener(names, holder.key, life).encode()
