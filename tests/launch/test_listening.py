"""Ranks that meet across hosts listen on the address that they use, and on no other."""

import socket

from launch.processes import free_port
from launch.targets import listening_addresses
from shardtrain.launch.external.control_channel import ControlChannel
from shardtrain.launch.external.environment import GivenRanks
from shardtrain.launch.store import open_store


def test_the_store_and_the_control_channel_listen_where_the_hosts_name_leads(monkeypatch, caplog):
    """The name stands for a second loopback address, so nothing here is open to a network."""
    port = free_port()
    resolve, create_server, asked = socket.getaddrinfo, socket.create_server, []

    def on_loopback_only(address, **options):
        asked.append(address[0])
        assert address[0] == "127.0.0.2"
        return create_server(address, **options)

    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest, **named: resolve("127.0.0.2", *rest, **named)
    )
    monkeypatch.setattr(socket, "create_server", on_loopback_only)
    monkeypatch.setattr(
        "shardtrain.launch.external.control_channel.open_store",
        lambda host, *rest: open_store("127.0.0.2", *rest),
    )
    before = set(listening_addresses())
    channel = ControlChannel(GivenRanks(0, 1, 0, 0, "head.test", port, one_host=False))
    assert set(listening_addresses()) - before == {"0200007F"}
    assert asked == ["127.0.0.2"] * 2
    assert "no other host can reach" in caplog.text
    channel.close()
