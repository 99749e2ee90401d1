"""The interface of a delivery client, and its errors.

Error messages appear in logs and on the worklist. They never quote a peer's response text, which
may name the patient, nor a URL or a header, which may contain a secret.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from maculink.domain.alerts import AlertMessage
from maculink.network.commitment_messages import SopReferences
from maculink_models.errors import MaculinkError


class DeliveryError(MaculinkError):
    pass


class DestinationUnavailableError(DeliveryError):
    """No delivery to this destination can succeed at present."""


class TransientDeliveryError(DeliveryError):
    """This delivery failed. A retry, or another delivery, may succeed."""


class MessageRejectedError(DeliveryError):
    """The receiver rejected this message for a cause that may or may not be temporary."""


class PermanentDeliveryError(DeliveryError):
    """A retry will fail until an administrator changes something."""


class UnsupportedClassError(PermanentDeliveryError):
    """The destination does not accept the object's SOP class."""


@contextmanager
def translate_errors(error_type: type[DeliveryError]) -> Iterator[None]:
    """Re-raise the network layer's errors, which contain no patient data, as `error_type`."""
    try:
        yield
    except DeliveryError:
        raise
    except MaculinkError as error:
        raise error_type(str(error)) from None


class DeliveryClient(ABC):
    """A send returns once the peer has confirmed it, and otherwise raises a DeliveryError."""

    @abstractmethod
    def connect(self) -> None:
        """Prepare for a send. An open connection is reused."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def check(self) -> str:
        """Test the peer without patient data. Return what was verified, or raise DeliveryError."""

    def send_report(self, files: Sequence[Path]) -> SopReferences:
        """Store a report's Part 10 files. Return the instances that the peer stored."""
        raise PermanentDeliveryError(
            "This name now belongs to an alert channel, which accepts no reports."
        )

    def send_alert(self, alert: AlertMessage) -> None:
        raise PermanentDeliveryError(
            "This name now belongs to a destination, which accepts no alerts."
        )
