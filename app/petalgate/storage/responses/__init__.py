"""Stored responses and their events, and what another gateway needs to go on with an unfinished one."""

from petalgate.storage.responses.events import (
    StoredEvent,
    number_events,
    output_from_events,
    response_so_far,
    terminal_event,
    usage_object,
)
from petalgate.storage.responses.runs import (
    Checkpoint,
    ClaimedResponse,
    Progress,
    Run,
    StoredResponse,
    TakenOverError,
)
from petalgate.storage.responses.schema import RESPONSES_SCHEMA
from petalgate.storage.responses.store import EVENT_BATCH_SIZE, ResponseStore

__all__ = [
    "EVENT_BATCH_SIZE",
    "RESPONSES_SCHEMA",
    "Checkpoint",
    "ClaimedResponse",
    "Progress",
    "ResponseStore",
    "Run",
    "StoredEvent",
    "StoredResponse",
    "TakenOverError",
    "number_events",
    "output_from_events",
    "response_so_far",
    "terminal_event",
    "usage_object",
]
