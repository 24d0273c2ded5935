from llmgw.proto import views


def operation(state, step, id="model/chat", **more):
    return views.OperationView(
        id=id, kind="model", state=state, step=step, started_at=0, updated_at=0, **more
    )


def change(action, model="chat"):
    return views.ModelChange(model=model, action=action, operation=f"model/{model}")


def node(reason=""):
    return views.NodeView(
        id="gpu01",
        state="cordoned",
        status="cordoned",
        holder="held",
        claims=[{"owner": "operator", "effect": "cordon", "reason": reason}],
        labels={},
        address="127.0.0.1",
        release="1",
        cpus=64,
        memory=2**39,
        gpus=[
            {"index": n, "uuid": None, "name": None, "gpu_class": "h100", "memory": None} for n in range(2)
        ],
        engines={"llamacpp": {"state": "installing"}},
        replicas=[],
        seen_at=0,
    )
