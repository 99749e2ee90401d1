import subprocess

import pytest

from maculink.config.settings import ClientTls
from maculink.demo.datasets import save_dataset
from maculink.network.associations import PeerError
from maculink_models.errors import MaculinkError
from tests.intake.clients import list_instances, make_opt_dataset, open_raw_client, send_instance
from tests.support.certificates import create_tls_settings
from tests.support.external_tools import find_program, wait_until


def test_dcmtk_stores_with_client_certificate(start_listener, tls, tmp_path):
    site, client = start_listener(listener={"tls": tls.server}), tls.client
    secure = ["+tls", client["key"], client["certificate"], "+cf", client["ca"]]
    address = ["127.0.0.1", str(site.config.listener.port)]
    file = save_dataset(make_opt_dataset(frames=3, side=400), tmp_path / "scan")
    subprocess.run([find_program("storescu"), "-R", *secure, *address, file], check=True)
    assert len(list_instances(site)) == 1


def test_client_certificate_required_only_with_client_ca(start_listener, tls, caplog):
    anonymous = ClientTls(ca=tls.client["ca"])
    lenient = start_listener(listener={"tls": tls.server.model_copy(update={"client_ca": None})})
    assert send_instance(lenient, make_opt_dataset(), tls=anonymous).Status == 0
    with pytest.raises(PeerError):
        send_instance(
            start_listener(listener={"tls": tls.server}), make_opt_dataset(), tls=anonymous
        )
    wait_until(lambda: "PEER_DID_NOT_RETURN_A_CERTIFICATE" in caplog.text)


def test_untrusted_certificate_or_plain_tcp_is_refused(start_listener, tls, tmp_path):
    site, other_client = (
        start_listener(listener={"tls": tls.server}),
        create_tls_settings(tmp_path / "other").client,
    )
    for settings in (ClientTls(**other_client | {"ca": tls.client["ca"]}), None):
        with pytest.raises(PeerError, match="TLS"):
            send_instance(site, make_opt_dataset(), tls=settings)
    assert list_instances(site) == []


def test_server_certificate_must_match_host(start_listener, tmp_path):
    other = create_tls_settings(tmp_path / "other", "127.0.0.9")
    with pytest.raises(PeerError, match=r"not trusted \(IP address mismatch"):
        send_instance(
            start_listener(listener={"tls": other.server}),
            make_opt_dataset(),
            tls=ClientTls(**other.client),
        )


def test_stalled_handshake_does_not_block_other_senders(start_listener, tls):
    site = start_listener(listener={"tls": tls.server})
    with open_raw_client(site, is_associated=False) as stalled:
        assert send_instance(site, make_opt_dataset(), tls=ClientTls(**tls.client)).Status == 0
        stalled.socket.setblocking(False)
        with pytest.raises(BlockingIOError):  # it is still being waited for
            stalled.socket.recv(1)


def test_mismatched_key_error_names_the_cause(start_listener, tls, tmp_path):
    wrong = tls.server.model_copy(
        update={"key": create_tls_settings(tmp_path / "other").server.key}
    )
    with pytest.raises(MaculinkError, match=r"Cannot use the certificate .*key values mismatch"):
        start_listener(listener={"tls": wrong})
