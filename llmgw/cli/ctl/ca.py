"""The certificate of the cluster's authority."""

from llmgw.cli.output import show, show_json
from llmgw.cli.session import Session, command


@command()
def ca(session: Session) -> None:
    """Print the certificate of the cluster's authority, which clients need where `tls` is `cluster`."""
    authority = session.client.get("/ca")
    if session.as_json:
        show_json(authority)
        return
    for line in authority["certificate"].splitlines():
        show(line)
