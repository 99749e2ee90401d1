"""Selects the delivery client that a peer's settings call for."""

from maculink.config.settings import AlertChannel, Config, Destination
from maculink.delivery.base import DeliveryClient
from maculink.delivery.mllp_client import MllpClient
from maculink.delivery.store_scu import StoreScuClient
from maculink.delivery.stow_client import StowClient
from maculink.delivery.webhook_client import WebhookClient


def create_delivery_client(config: Config, peer: Destination | AlertChannel) -> DeliveryClient:
    if isinstance(peer, Destination):
        return StowClient(peer) if peer.url else StoreScuClient(peer, config.listener.ae_title)
    return WebhookClient(peer) if peer.url else MllpClient(peer, config.zone)
