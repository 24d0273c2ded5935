"""A restore that waits: what differs from its backup, and an admin's confirmation."""

from fastapi import Request
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.forms import Dialog, Form, Result, action
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.roles import needs
from llmgw.control.restore import waiting
from llmgw.proto.restore import VALID_AGAIN, ConfirmRequest
from llmgw.util.readable import count, few

router = page_router()


@router.get("/restore", dependencies=needs("viewer"))
async def restore_page(request: Request, cluster: TheCluster) -> Response:
    return render(request, "restore.html", restore=await cluster.store.read(waiting.view))


@action(
    router,
    "/confirm-restore",
    "admin",
    Dialog("Confirm the restore", "Confirm", [], about=f"{VALID_AGAIN}.", rehearsed=True),
)
async def confirm(form: Form) -> Result:
    store = form.cluster.store
    if not form.dry:
        await store.write(waiting.confirm, form.caller.login, ConfirmRequest(digest=form.scope))
        return Result("Confirmed the restore.", goes_to="/admin")
    seen = await store.read(waiting.view)
    if not seen.waiting:
        return Result("No restore is waiting.", possible=False)
    unheard = f"Not heard from yet: {few(seen.unheard, 12)}. One that differs will wait to be confirmed."
    return Result(
        f"Accepts {count(len(seen.differences), 'difference')} from the backup.",
        notes=[f"{each.node}: {each.what}; {each.then}." for each in seen.differences],
        warnings=[unheard] if seen.unheard else [],
        scope=seen.digest,
    )
