"""Tying an account to the issuer, and setting it free."""

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation, writes
from llmgw.control.sso import people
from llmgw.proto.accounts import Account
from llmgw.proto.actions import sso as declared
from llmgw.proto.actions.access import OneAccount
from llmgw.proto.actions.action import Answer


@writes(declared.LINK_ACCOUNT)
def link_account(db: Connection, call: Invocation, request: declared.LinkAccount) -> Answer[Account]:
    account = people.link(db, call.author, call.config.sso, request.login, request.subject)
    summary = f"{account.login} {call.be()} linked to the subject {request.subject}, with no password."
    return Answer(result=account, summary=summary)


@writes(declared.UNLINK_ACCOUNT)
def unlink_account(db: Connection, call: Invocation, request: OneAccount) -> Answer[Account]:
    account = people.unlink(db, call.author, request.login)
    return Answer(
        result=account, summary=f"{account.login} {call.be()} a local account, with the role {account.role}."
    )
