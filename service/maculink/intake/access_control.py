"""Identifies the entity that requests an association, and the services that it may use."""

import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from maculink.config.settings import Config, SenderSettings
from maculink.domain.identity import InstanceHeader
from maculink.intake.pending_retrievals import is_retrieval_pending
from maculink.intake.spool import InstanceOrigin, StoreRejectedError
from maculink.network.status import DimseStatus
from maculink.site import Site

IpAddress = IPv4Address | IPv6Address


@dataclass(frozen=True)
class CallingEntity:
    ae_title: str
    address: IpAddress
    sender: SenderSettings | None = None
    """Set if it may send unrequested instances."""
    is_archive: bool = False
    """It may send the instances that Maculink requested by C-MOVE."""
    is_archive_node: bool = False
    """It has the archive's AE title or address: a PACS may send from another of either."""
    is_commitment_provider: bool = False
    """It may report the results of Maculink's Storage Commitment requests."""

    @property
    def is_known(self) -> bool:
        return bool(self.sender or self.is_archive or self.is_commitment_provider)

    def resolve_origin(
        self, site: Site, header: InstanceHeader, move_originator: str
    ) -> InstanceOrigin:
        """Raises StoreRejectedError if this entity may not send the instance."""
        archive = site.config.archive
        if archive and (
            move_originator == site.config.listener.ae_title
            or (
                self.is_archive_node and is_retrieval_pending(site, header.study.study_instance_uid)
            )
        ):
            return InstanceOrigin(archive.secondary_capture, is_retrieved=True)
        if self.sender:
            return InstanceOrigin(self.sender.secondary_capture)
        raise StoreRejectedError(
            DimseStatus.NOT_AUTHORIZED, "this AE title is not among Maculink's senders"
        )

    def __str__(self) -> str:
        return f"{self.ae_title!r} at {self.address}"


def parse_address(host: str) -> IpAddress:
    """Parse a socket address, without its IPv6 zone and with an IPv4-mapped address unwrapped."""
    address = ip_address(host.partition("%")[0])
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def is_sender_address(config: Config, address: IpAddress) -> bool:
    if not config.senders:
        return address.is_loopback
    return any(address in sender.host for sender in config.senders)


def identify_caller(config: Config, ae_title: str, address: IpAddress) -> CallingEntity:
    matching_senders = (
        sender
        for sender in config.senders
        if sender.ae_title == ae_title and address in sender.host
    )
    sender = next(matching_senders, None)
    if not config.senders and address.is_loopback:
        sender = SenderSettings.model_construct(ae_title=ae_title, host=ip_network(address))
    archive_matches = [False]
    if (archive := config.archive) and archive.retrieve == "move":
        archive_matches = [archive.ae_title == ae_title, _is_host_address(archive.host, address)]
    return CallingEntity(
        ae_title,
        address,
        sender,
        is_archive=all(archive_matches),
        is_archive_node=any(archive_matches),
        is_commitment_provider=any(
            destination.commitment
            and destination.ae_title == ae_title
            and _is_host_address(destination.host or "", address)
            for destination in config.destinations
        ),
    )


def _is_host_address(host: str, address: IpAddress) -> bool:
    try:
        address_infos = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return False
    return any(parse_address(str(info[4][0])) == address for info in address_infos)
