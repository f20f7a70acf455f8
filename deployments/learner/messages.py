"""The messages between an ingress and the learner, which returns errors as values."""

from typing import NamedTuple

from compass.learning.messages import Observation, Routes

LEARNER_DEPLOYMENT = "learner"


class SyncRequest(NamedTuple):
    observations: list[Observation]
    encoder_key: str
    """That of the observations' embeddings."""
    encoder_application: str | None
    """The application whose deployment of that encoder is running."""


class SyncResult(NamedTuple):
    routes: Routes
    encoder_key: str
    is_recording: bool
    """False if the last observations could not be stored, as on a full disk."""
    is_healthy: bool
    """False if the last attempt of any operation failed."""
