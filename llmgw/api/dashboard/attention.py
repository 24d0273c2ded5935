"""Where each problem leads on the dashboard: the page of its subject, and a button for its remedy."""

from typing import NamedTuple

from llmgw.api.dashboard.wording import url
from llmgw.control.attention.problem import ActionName, Problem
from llmgw.proto.accounts import Role

_LABELS: dict[ActionName, str] = {
    "accept-gpus": "Accept",
    "apply": "Edit",
    "confirm-restore": "Confirm",
    "drain": "Drain",
    "engine-build": "Try again",
    "hold": "Hold",
    "reclaim": "Reclaim",
    "release": "Release",
    "scale": "Scale",
    "uncordon": "Uncordon",
}


class Button(NamedTuple):
    """Opens the dialog of a problem's remedy, for those who have the role."""

    label: str
    href: str
    role: Role


def button(problem: Problem) -> Button | None:
    if problem.remedy is None:
        return None
    action = problem.remedy.action
    role: Role = "admin" if action == "confirm-restore" else "operator"
    return Button(_LABELS[action], url(f"/{action}", **problem.remedy.arguments), role)


def page(problem: Problem) -> str:
    first = problem.names[0]
    match problem.about:
        case "node" if problem.kind == "engine_failed" or len(problem.names) == 1:
            return url(f"/nodes/{first}")
        case "node" if problem.kind == "gpu_fault":
            return url("/events")
        case "node":
            return url(who="unhealthy")
        case "model":
            return url("/model", name=first)
        case "domain":
            return url(q=first)
        case "operation":
            return url("/operation", id=first)
        case "slurm" | "restore":
            return url(f"/{problem.about}")
        case "budget":
            return url("/budgets", q="group")
        case "server":
            return url("/events")
        case "gateway" | "weights":
            return url("/models", period="15m")
