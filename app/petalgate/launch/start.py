"""`petalgate start`: this machine's part of a static file."""

import contextlib
import ipaddress
import signal
import socket
from typing import Literal

from petalgate.launch.home import open_home
from petalgate.launch.join import Follower
from petalgate.launch.seats import Layout, Seat, Site, family_of, is_wildcard
from petalgate.launch.static import read_static
from petalgate.launch.up import lead
from petalgate.launch.voice import Voice
from petalgate_proto.launching import StartSettings
from petalgate_proto.process import StartupError
from petalgate_proto.rendezvous import Rendezvous
from petalgate_proto.secret import Secret
from petalgate_proto.values import is_loopback, join_address


def start(given: StartSettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings, gateway, processes = read_static(given)
    secret = settings.secret_text()
    if not secret:
        raise StartupError(
            f"every machine needs the same cluster secret: make one with `openssl rand -hex 24`, and name its "
            f"file as secret-file in {settings.file}"
        )
    hosts = dict.fromkeys(entry.host for entry in (gateway, *processes))
    sites = {host: site for host in hosts if (site := _own_site(settings, host))}
    if not sites:
        raise StartupError(
            f"none of the addresses in {settings.file} ({', '.join(hosts)}) is this machine's; "
            "behind a NAT, say which is with --announce"
        )

    def seats(role: Literal["worker", "node"]) -> list[Seat]:
        # Numbered over the whole file, so that a log's name says which entry it is.
        return [
            Seat(f"{role}-{index}", role, sites[entry.host], entry.wish, entry.port)
            for index, entry in enumerate(entry for entry in processes if entry.role == role)
            if entry.host in sites
        ]

    layout = Layout(next(iter(sites.values())), seats("worker"), seats("node"))
    voice = Voice("start", settings.log_format)
    if gateway.host in sites:
        host = settings.host if "host" in settings.model_fields_set else sites[gateway.host].listen
        local = not any(entry.role == "node" for entry in processes)
        lead(
            settings.model_copy(update={"host": host, "port": gateway.port, "secret": secret}),
            layout,
            voice,
            local=local,
        )
        return
    address = join_address(gateway.host, gateway.port)
    rendezvous = Rendezvous(
        f"{'https' if settings.tls_cert else 'http'}://{address}", Secret(secret), settings.tls_ca
    )
    with open_home(settings.data_dir, f"start-{address}") as home:
        Follower(settings, secret, rendezvous, home, lambda _: layout, voice, patient=True).run()


def _own_site(settings: StartSettings, host: str) -> Site | None:
    """Where to listen for the entries of that host, if it is this machine."""
    everywhere = settings.listen or ("::" if ":" in host else "0.0.0.0")
    if settings.announce:
        return Site(everywhere, host, host) if host == settings.announce.lower() else None
    if settings.listen and not is_wildcard(settings.listen):
        return Site(host, None, host) if host == settings.listen.lower() else None
    try:
        with socket.socket(family_of(host)) as trial:
            trial.bind((host, 0))
    except (OSError, TypeError, UnicodeError):
        return None
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return Site(settings.listen or host, host if settings.listen else None, host)
    # Many systems resolve their own name to loopback, where no other machine would find them.
    return Site(host if is_loopback(host) else everywhere, None, host)
