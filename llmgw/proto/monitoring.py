"""What monitoring systems are told."""

from typing import Literal

from llmgw.proto.base import Message


class ServerHealth(Message):
    """The body of a server's answer to a health check."""

    status: Literal["ok", "starting", "store_not_writable"]


class TargetGroup(Message):
    """An entry of Prometheus' HTTP service discovery."""

    targets: list[str]
    labels: dict[str, str]
