"""`llmgw up` on a machine that allows no namespace."""

import socket

import httpx
import psutil
import pytest

from tests.support.cluster import LLMGW, PLAIN_HTTP
from tests.support.no_namespaces import without
from tests.support.waiting import until


def test_no_other_process_reaches_any_of_temporals_ports(new_cluster):
    cluster = new_cluster()
    cluster.up("--no-model", program=without("unshare", "filter") + LLMGW)
    cluster.run("ctl", "drain", "local-1")
    token = {"authorization": "Bearer " + (cluster.folder / "admin.token").read_text().strip()}
    ui = f"{cluster.admin_url}/temporal/api/v1/namespaces/default/workflows"
    until(lambda: "Reconcile" in httpx.get(ui, headers=token, **PLAIN_HTTP).text, "Temporal's UI")

    family = psutil.Process(cluster.processes["up"].pid).children(recursive=True)
    (temporal,) = [each for each in family if each.name() == "temporal"]
    ports = [each.laddr for each in temporal.net_connections() if each.status == psutil.CONN_LISTEN]
    assert len(ports) >= 5, "the frontend, the UI, the metrics and the internal services"
    for address in ports:
        with pytest.raises(TimeoutError):
            socket.create_connection(address, 0.2, ("127.0.0.2", 0))
        with pytest.raises(TimeoutError):
            socket.create_connection(address, 0.2)


def test_where_they_cannot_be_closed_it_refuses_and_says_what_to_do(new_cluster):
    cluster = new_cluster()
    cluster.spawn(
        "up", "up", "--dir", cluster.folder, "--no-model", program=without("unshare", "seccomp") + LLMGW
    )
    assert cluster.processes["up"].wait(300) == 1
    assert "any local user" in cluster.output("up") and "Allow user namespaces" in cluster.output("up")
    assert not list(cluster.folder.glob("temporal/*.db"))
