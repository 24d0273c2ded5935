"""What a certificate allows, and what another user of the machine can reach."""

import json
import os
import subprocess
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice import v1 as api
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer

from llmgw.artifacts.conda import host_platform
from llmgw.clients.channel import dial_blocking
from llmgw.clients.temporal import connect
from llmgw.proto import agent_api
from llmgw.security.authority import Authority
from llmgw.security.credentials import Credentials
from llmgw.security.identity import node_tls_name
from llmgw.worker.control import WORKFLOWS, workflow_runner
from tests.support.cluster import QUICK_CHAT, Cluster, chat_model, gguf_of
from tests.support.pki import credentials_for
from tests.support.waiting import until

SERVICE = "/temporal.api.workflowservice.v1.WorkflowService/"
DENIED = grpc.StatusCode.PERMISSION_DENIED
NOBODY = 65534


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    with Cluster(tmp_path_factory.mktemp("agent API"), shared_cache, debug_pprof=True) as cluster:
        cluster.start().apply(chat_model())
        cluster.issue("other")
        yield cluster


def of_node(cluster, name):
    return Credentials(cluster.node_dir(name) / "pki")


def call(cluster, credentials, method, request):
    body = request if isinstance(request, bytes) else request.SerializeToString()
    with dial_blocking(cluster.agent_api, credentials) as channel:
        return next(channel.unary_stream(method)(body, timeout=60))


def refusal(cluster, credentials, method, request=b""):
    with pytest.raises(grpc.RpcError) as caught:
        call(cluster, credentials, method, request)
    return caught.value.code()


def test_a_node_hands_over_only_the_logs_of_its_own_failed_replicas(cluster):
    (replica,) = cluster.replicas("chat")
    log = agent_api.FailedLog(replica=replica["id"], text="made up").model_dump_json().encode()
    for node in ("n1", "other"):
        assert (
            refusal(cluster, of_node(cluster, node), agent_api.KEEP_LOG, log)
            == grpc.StatusCode.FAILED_PRECONDITION
        )


def test_a_node_gets_the_variables_only_of_its_own_replicas(cluster):
    replica = cluster.replicas("chat")[0]["id"].encode()
    assert call(cluster, of_node(cluster, "n1"), agent_api.ENV, replica) == b"{}"
    assert refusal(cluster, of_node(cluster, "other"), agent_api.ENV, replica) == DENIED


def poll_of(queue):
    return api.PollActivityTaskQueueRequest(namespace="default", task_queue=TaskQueue(name=queue))


@pytest.mark.parametrize("queue", ["node-n1", "control", "/_sys/node-n1/1"])
def test_a_node_cannot_poll_another_queue(cluster, queue):
    assert (
        refusal(cluster, of_node(cluster, "other"), SERVICE + "PollActivityTaskQueue", poll_of(queue))
        == DENIED
    )


def test_a_node_cannot_answer_another_nodes_task(cluster):
    # A node that reports and runs no worker, so that the test can take its task.
    cluster.issue("idle")
    idle, other = of_node(cluster, "idle"), of_node(cluster, "other")
    machine = {"release": "0", "address": "127.0.0.1", "platform": host_platform(), "glibc": "2.36"}
    report = {"machine": machine | {"cpus": 1, "memory": 0}, "load": {}, "engines": {}, "shards": {}}
    assert call(cluster, idle, agent_api.REPORT, json.dumps(report).encode())
    reply = call(cluster, idle, SERVICE + "PollActivityTaskQueue", poll_of("node-idle"))
    token = api.PollActivityTaskQueueResponse.FromString(reply).task_token
    for name in ("RecordActivityTaskHeartbeat", "RespondActivityTaskCompleted", "RespondActivityTaskFailed"):
        for stolen in (token, token[32:]):
            request = getattr(api, name + "Request")(namespace="default", task_token=stolen)
            assert refusal(cluster, other, SERVICE + name, request) == DENIED
    own = api.RespondActivityTaskCompletedRequest(namespace="default", task_token=token)
    assert call(cluster, idle, SERVICE + "RespondActivityTaskCompleted", own) == b""
    # That answer had no content, which must end the install and not block its workflow.
    until(lambda: "cannot be read" in cluster.node("idle")["engines"]["llamacpp"]["detail"])


async def test_a_node_cannot_start_or_signal_a_workflow_or_read_history(cluster):
    server = await connect(lambda: cluster.agent_api, Credentials(cluster.folder / "pki"), "test")
    assert (await server.get_workflow_handle("reconcile").fetch_history()).events
    node = await connect(lambda: cluster.agent_api, of_node(cluster, "other"), "test")
    reconcile = node.get_workflow_handle("reconcile")
    for attempt in (
        node.start_workflow("Reconcile", id="mine", task_queue="control"),
        reconcile.fetch_history(),
        reconcile.signal("changed"),
        reconcile.terminate(),
        node.count_workflows(),
        node.get_async_activity_handle(workflow_id="reconcile", run_id=None, activity_id="1").complete(),
    ):
        with pytest.raises(RPCError) as caught:
            await attempt
        assert caught.value.status == RPCStatusCode.PERMISSION_DENIED


async def test_every_workflow_answers_progress_and_replays(cluster):
    server = await connect(lambda: cluster.agent_api, Credentials(cluster.folder / "pki"), "test")
    (replica,) = cluster.replicas()
    steps = {"reconcile": "placed", "install/n1/llamacpp": "is ready", f"replica/{replica['id']}": "serving"}
    replayer = Replayer(
        workflows=WORKFLOWS, workflow_runner=workflow_runner(), data_converter=server.data_converter
    )
    for id, step in steps.items():
        assert step in (await server.get_workflow_handle(id).query("progress"))["step"]
        await replayer.replay_workflow(await server.get_workflow_handle(id).fetch_history())


def test_a_node_gets_neither_routes_nor_files_that_are_not_meant_for_it(cluster, shared_cache):
    request = agent_api.FetchRequest(sha256=gguf_of(shared_cache, QUICK_CHAT).name).model_dump_json().encode()
    assert call(cluster, of_node(cluster, "n1"), agent_api.FETCH, request).startswith(b"GGUF")
    assert refusal(cluster, of_node(cluster, "other"), agent_api.FETCH, request) == DENIED
    assert refusal(cluster, of_node(cluster, "n1"), agent_api.ROUTES) == DENIED
    assert refusal(cluster, of_node(cluster, "n1"), agent_api.REVISION) == DENIED


def test_a_gateway_can_neither_report_nor_reach_temporal(cluster):
    gateway = Credentials(cluster.folder / "gateway" / "pki")
    assert refusal(cluster, gateway, agent_api.REPORT) == DENIED
    assert refusal(cluster, gateway, SERVICE + "GetSystemInfo") == DENIED


def test_a_report_that_is_not_well_formed_is_refused(cluster):
    report = b'{"machine": {"address": "x\\r\\nHost: y"}}'
    assert (
        refusal(cluster, of_node(cluster, "other"), agent_api.REPORT, report)
        == grpc.StatusCode.INVALID_ARGUMENT
    )
    assert not cluster.node("other")


def test_another_clusters_certificate_is_refused(cluster, tmp_path):
    stranger = credentials_for(Authority(tmp_path / "ca"), tmp_path / "pki", "server", "s")
    stranger.authority.write_bytes(of_node(cluster, "n1").authority.read_bytes())
    assert refusal(cluster, stranger, SERVICE + "GetSystemInfo") == grpc.StatusCode.UNAVAILABLE


def test_a_certificate_that_expires_stops_working_on_its_open_connection(cluster, tmp_path):
    brief = credentials_for(Authority(cluster.folder / "authority"), tmp_path, "node", "brief", life=4)
    with dial_blocking(cluster.agent_api, brief) as channel:
        ask = channel.unary_unary(SERVICE + "GetSystemInfo")
        assert ask(b"")
        error = until(lambda: ask.future(b"").exception())
    assert (error.code(), error.details()) == (
        grpc.StatusCode.UNAUTHENTICATED,
        "this certificate has expired",
    )


def test_a_node_cannot_reach_a_runner(cluster):
    (replica,) = cluster.replicas()
    port = json.loads((cluster.node_dir("n1") / "replicas" / replica["id"] / "status.json").read_text())[
        "port"
    ]

    def status_as(credentials):
        with httpx.Client(verify=credentials.client_context(), trust_env=False) as client:
            return client.post(
                f"https://127.0.0.1:{port}/v1/completions",
                json={"prompt": "Hi", "max_tokens": 1},
                headers={"x-llmgw-replica": replica["id"]},
                extensions={"sni_hostname": node_tls_name("n1")},
            ).status_code

    assert status_as(Credentials(cluster.folder / "gateway" / "pki")) == 200
    assert status_as(of_node(cluster, "other")) == status_as(of_node(cluster, "n1")) == 403


def test_temporal_has_no_listener_on_this_machines_network(cluster):
    server = psutil.Process(cluster.processes["server"].pid)
    temporal = next(child for child in server.children(recursive=True) if child.name() == "temporal")
    assert Path(f"/proc/{temporal.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
    ports = {each.laddr.port for each in server.net_connections() if each.status == psutil.CONN_LISTEN}
    assert ports == {int(cluster.settings[key].split(":")[1]) for key in ("admin_listen", "agent_listen")}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_reaches_neither_temporal_nor_the_token_nor_the_engine(cluster):
    # Made enterable, so that what refuses is llmgw's doing and not pytest's.
    cluster.folder.chmod(0o755)
    (replica,) = cluster.replicas()

    def as_nobody(*command):
        return subprocess.run(
            command,
            cwd=cluster.folder,
            user=NOBODY,
            group=NOBODY,
            extra_groups=[],
            capture_output=True,
            text=True,
        )

    assert as_nobody("cat", "server.yaml").returncode == 0
    engine = f"nodes/n1/replicas/{replica['id']}/run/engine.sock"
    for private in (
        "temporal/grpc.sock",
        "temporal/ui.sock",
        "admin.token",
        "store/llmgw.db",
        "pki/tls.key",
        engine,
    ):
        assert (cluster.folder / private).exists()
        assert "Permission denied" in as_nobody("cat", private).stderr


def test_api_and_debug_demand_the_token_and_health_and_metrics_do_not(cluster):
    token = {"Authorization": f"Bearer {(cluster.folder / 'admin.token').read_text().strip()}"}
    with httpx.Client(base_url=cluster.admin_url, trust_env=False, timeout=60) as http:
        routes = http.get("/api/v1/openapi.json", headers=token).json()["paths"]
        closed = [
            (method, path) for path in routes.keys() - {"/health", "/metrics"} for method in routes[path]
        ]
        assert len(closed) > 10
        for method, path in [*closed, ("get", "/api/v1/openapi.json"), ("get", "/api/nothing")]:
            for headers in (
                {},
                {"Authorization": "Bearer wrong"},
                {"Authorization": f"Bearer {cluster.key}"},
            ):
                assert http.request(method, path, headers=headers).status_code == 401, path
        assert http.get("/health").status_code == 200
        assert ',state="serving"} 1' in http.get("/metrics").text
        for profile in ("profile", "heap"):
            assert http.get(f"/debug/pprof/{profile}?seconds=1.5", headers=token).text
    assert (cluster.folder / "admin.token").stat().st_mode & 0o777 == 0o600
    refused = cluster.run("ctl", "nodes", status=1, env={"LLMGW_ADMIN_TOKEN": "wrong"})
    assert "--token-file" in refused.stderr
