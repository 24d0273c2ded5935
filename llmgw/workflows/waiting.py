"""Waiting costs nothing in a workflow. In an activity it costs heartbeats, each of which Temporal Cloud bills."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from llmgw.proto.calls import WAITING

T = TypeVar("T")

LONGEST_PAUSE = 300.0
CHECK_DOWNLOAD_EVERY = 60.0
"""A server that restarts forgets who waited for its downloads."""


async def ask_until_done(ask: Callable[[], Awaitable[T]], has_news: Callable[[], bool], at_most: float) -> T:
    """Runs an activity that may end with `Waiting`, and again once `has_news`, or after `at_most` seconds.

    A report only says when to ask. It is the activity's answer that counts.
    """
    while True:
        try:
            return await ask()
        except ActivityError as error:
            if not (isinstance(error.cause, ApplicationError) and error.cause.type == WAITING):
                raise
        with suppress(TimeoutError):
            await workflow.wait_condition(has_news, timeout=at_most, timeout_summary="Ask again")


def growing_pause(since: float, least: float) -> float:
    """For what no report announces. It adds at most a tenth to the wait."""
    return min(max((workflow.time() - since) / 10, least), LONGEST_PAUSE)
