"""The running server's part in its listeners' TLS."""

import asyncio
import logging
import ssl

from llmgw.control.cluster import Cluster
from llmgw.gateway.certificate import LOOK_EVERY, Certificate, admin_files
from llmgw.relay.tls import following
from llmgw.server import gateway_view, listener_tls
from llmgw.util.errors import LlmgwError

log = logging.getLogger(__name__)


def admin_context(cluster: Cluster) -> ssl.SSLContext | None:
    listener_tls.renew(cluster.config, cluster.authority)
    files = admin_files(cluster.config)
    return following(Certificate(files, "admin_tls")) if files else None


async def keep_certificates(cluster: Cluster) -> None:
    """Runs for ever. It renews the cluster's own, and hands any renewed one to the gateway's service."""

    def look() -> None:
        try:
            listener_tls.renew(cluster.config, cluster.authority, keep_names=True)
        finally:
            gateway_view.refresh_tls(cluster.config)

    said = ""
    while True:
        await asyncio.sleep(LOOK_EVERY)
        try:
            await asyncio.to_thread(look)
        except (LlmgwError, OSError) as error:
            if str(error) != said:
                log.warning("keeping a listener's old certificate: %s", error)
            said = str(error)
        else:
            said = ""
