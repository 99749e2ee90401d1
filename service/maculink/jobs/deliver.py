"""The DELIVER job: sends one destination's due deliveries, for up to `RUN_SECONDS`."""

import logging
import time
from contextlib import closing

from maculink.config.settings import AlertChannel, Destination
from maculink.db.engine import DatabaseUnavailableError
from maculink.delivery.base import (
    DeliveryClient,
    DeliveryError,
    DestinationUnavailableError,
    MessageRejectedError,
    PermanentDeliveryError,
    TransientDeliveryError,
)
from maculink.delivery.factory import create_delivery_client
from maculink.delivery.store_scu import StoreScuClient
from maculink.logging_config import describe_error
from maculink.network.commitment_messages import SopReferences
from maculink.outbox import attempts
from maculink.outbox.attempts import PendingDelivery
from maculink.site import Site

RUN_SECONDS = 5
MAX_FAILURES_PER_RUN = 3
"""With no success in the same run, this many failures defer the whole destination."""
COMMITMENT_WAIT_SECONDS = 2
"""How long an idle association stays open for a Storage Commitment result."""

log = logging.getLogger(__name__)


def run_delivery_job(site: Site, destination_name: str) -> None:
    """A job that finds nothing due queues no successor, so that jobs cannot multiply."""
    if (delivery := attempts.get_next_delivery(site, destination_name)) is None:
        return
    config = site.config
    peers: tuple[Destination | AlertChannel, ...] = (*config.destinations, *config.alerts)
    if (peer := next((peer for peer in peers if peer.name == destination_name), None)) is None:
        error_message = (
            f"The config no longer has {destination_name!r}. Restore it, then run `maculink retry`."
        )
        count = attempts.fail_pending_deliveries(site, destination_name, error_message)
        log_fields = {"destination": destination_name, "count": count, "error": error_message}
        log.error("Deliveries failed", extra=log_fields)
        return
    with closing(create_delivery_client(config, peer)) as client:
        _send_due_deliveries(site, client, delivery)
    attempts.schedule_next_job(site, destination_name)


def _send_due_deliveries(
    site: Site, client: DeliveryClient, delivery: PendingDelivery | None
) -> None:
    has_response, failure_count, elapsed_seconds = False, 0, 0.0
    while delivery and failure_count < MAX_FAILURES_PER_RUN and elapsed_seconds < RUN_SECONDS:
        start_time = time.monotonic()
        try:
            _try_delivery(site, client, delivery)
        except (DestinationUnavailableError, TransientDeliveryError) as error:
            log.warning("A delivery will be retried", extra=_build_log_fields(delivery, error))
            failure_count += 1
            if isinstance(error, DestinationUnavailableError) or (
                failure_count == MAX_FAILURES_PER_RUN and not has_response
            ):
                attempts.defer_destination(site, delivery, str(error))
                return
            attempts.schedule_retry(site, delivery, str(error))
        else:
            # A timeout on one delivery does not use up the time of the others.
            has_response = True
            elapsed_seconds += time.monotonic() - start_time
        # Deliveries that always fail would otherwise stay at the head of the queue.
        delivery = attempts.get_next_delivery(
            site, delivery.destination_name, fewest_attempts_first=failure_count > 0
        )


def _try_delivery(site: Site, client: DeliveryClient, delivery: PendingDelivery) -> None:
    try:
        client.connect()
        if attempts.is_still_pending(site, delivery):  # connecting can take up to the timeout
            _send_delivery(site, client, delivery)
    except PermanentDeliveryError as error:
        log.error("A delivery failed", extra=_build_log_fields(delivery, error))
        attempts.mark_failed(site, delivery, str(error))
    except MessageRejectedError as error:
        log.warning("A delivery was rejected", extra=_build_log_fields(delivery, error))
        attempts.record_rejection(site, delivery, str(error))
    except DeliveryError, DatabaseUnavailableError:
        raise
    except Exception as error:
        log.exception("A delivery raised an unexpected error", extra=_build_log_fields(delivery))
        raise TransientDeliveryError(
            f"Sending stopped on an unexpected error: {describe_error(error)}."
        ) from None


def _send_delivery(site: Site, client: DeliveryClient, delivery: PendingDelivery) -> None:
    if delivery.alert:
        client.send_alert(delivery.alert)
    else:
        references = delivery.commitment_references or client.send_report(delivery.files)
        if references and isinstance(client, StoreScuClient) and client.destination.commitment:
            _request_commitment(site, client, delivery, references)
            return
    attempts.mark_sent(site, delivery)
    log.info("Delivered", extra=_build_log_fields(delivery))


def _request_commitment(
    site: Site, client: StoreScuClient, delivery: PendingDelivery, references: SopReferences
) -> None:
    transaction_uid = attempts.begin_commitment(site, delivery, references)
    deadline = time.monotonic() + COMMITMENT_WAIT_SECONDS

    def should_wait() -> bool:
        next_delivery = attempts.get_next_delivery(site, delivery.destination_name)
        has_unsent_report = next_delivery and next_delivery.commitment_references is None
        return (
            not has_unsent_report
            and time.monotonic() < deadline
            and attempts.is_awaiting_commitment(site, delivery)
        )

    client.request_commitment(
        transaction_uid,
        references,
        lambda uid, failed_uids: attempts.record_commitment(site, uid, failed_uids),
        should_wait,
    )


def _build_log_fields(
    delivery: PendingDelivery, error: DeliveryError | None = None
) -> dict[str, object]:
    return {
        "study": delivery.study_id,
        "destination": delivery.destination_name,
        "what": "alert" if delivery.alert else "report",
    } | ({"error": str(error)} if error else {})
