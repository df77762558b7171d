"""`petalgate up`: the gateway's machine, alone or at the head of a cluster."""

import contextlib
import signal
import socket
from pathlib import Path

from petalgate.access.exposure import check_exposure
from petalgate.launch import welcome
from petalgate.launch.crew import Crew, Status, find_gaps, make_logdir, name_blocks
from petalgate.launch.depot import run_depot
from petalgate.launch.home import Home, open_home, with_own_secret
from petalgate.launch.ports import Berth, Ports, berths_of
from petalgate.launch.reporter import Reporter
from petalgate.launch.scratch import scratch_folder
from petalgate.launch.seats import Layout, Site, is_wildcard
from petalgate.launch.voice import Voice
from petalgate.listener import listen
from petalgate_proto.cluster import FILES, Card, Defaults
from petalgate_proto.launching import Enrolment, StartSettings, UpSettings
from petalgate_proto.process import StartupError
from petalgate_proto.rendezvous import Rendezvous
from petalgate_proto.values import is_loopback, join_address, split_address

_Settings = UpSettings | StartSettings


def up(settings: UpSettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    voice = Voice("up", settings.log_format)
    if is_loopback(settings.host) and not is_loopback(split_address(settings.listen or "localhost", 0)[0]):
        raise StartupError("other machines must reach the gateway too: give --host as well as --listen")
    _check_reachable(settings.host)
    wants_others = settings.listen or settings.announce or settings.blocks or not settings.workers
    alone = is_loopback(settings.host) and not wants_others
    layout = Layout.uniform(
        Site.at("127.0.0.1" if alone else settings.listen or settings.host, settings.announce),
        settings.workers,
        0 if settings.blocks == "none" else settings.nodes,
        settings.replicas,
        None if settings.blocks == "none" else settings.blocks,
    )
    if alone:
        _run_alone(settings, layout, voice)
    else:
        lead(settings, layout, voice, local=not settings.nodes)


def _check_reachable(host: str) -> None:
    """Many systems resolve their own name to loopback, where no other machine would find them."""
    with contextlib.suppress(OSError, UnicodeError):
        if not is_loopback(host) and is_loopback(address := socket.gethostbyname(host)):
            raise StartupError(
                f"{host} stands for {address} here, which no other machine can reach; give --host this "
                f"machine's IP address, or --host 0.0.0.0 --announce {host}"
            )


def _run_alone(settings: UpSettings, layout: Layout, voice: Voice) -> None:
    keyed = check_exposure(settings)
    settings = with_own_secret(settings)
    # Held through the download, so that a busy port shows first and a free one stays free.
    with listen(settings.host, settings.port) as reserved, scratch_folder() as scratch:
        settings = settings.model_copy(update={"port": reserved.getsockname()[1]})
        gateway, logdir = _own_gateway(settings), make_logdir(settings, str(settings.port))
        crew = Crew(
            settings, layout, gateway, voice, local=not settings.nodes, scratch=scratch, logdir=logdir
        )
        unsaid = [welcome.ready(settings.model, gateway.url, keyed=keyed)]

        def look(_: Status | None, started: bool) -> bool:
            if started and unsaid:
                print(unsaid.pop(), flush=True)
            return True

        with contextlib.closing(crew):
            plan = crew.prepare()
            reserved.close()
            crew.run(plan, look)


def lead(settings: _Settings, layout: Layout, voice: Voice, *, local: bool) -> None:
    """Runs the gateway and this machine's part of the model, and tells the other machines what is served."""
    keyed = check_exposure(settings)
    settings = with_own_secret(settings)
    if not Path(settings.model).name and not settings.dht_prefix:
        # The default would be the name of each machine's current folder.
        settings = settings.model_copy(update={"dht_prefix": "model"})
    with contextlib.ExitStack() as stack:
        # Before the home is taken, so that a second command on a busy port leaves nothing behind.
        reserved = stack.enter_context(listen(settings.host, settings.port)) if settings.port else None
        home = stack.enter_context(open_home(settings.data_dir, f"gateway-{settings.port}"))
        ports = stack.enter_context(Ports(settings.port_range, home.record.ports))
        own = [] if reserved else [Berth("gateway", Site.at(settings.host, None), public=False)]
        ports.reserve([*own, *berths_of(layout, beside_gateway=True)])
        home.remember(ports=ports.numbers)
        settings = settings.model_copy(update={"port": settings.port or ports.numbers["gateway"]})
        gateway = _own_gateway(settings)
        crew = Crew(
            settings,
            layout,
            gateway,
            voice,
            local=local,
            scratch=stack.enter_context(scratch_folder()),
            logdir=make_logdir(settings, str(settings.port)),
            home=home,
            ports=ports.numbers,
        )
        stack.callback(crew.close)
        template = _read_template(settings)
        plan = crew.prepare(Enrolment(machine=home.record.id, shelf=home.shelf))
        if not local:
            gaps = find_gaps(plan.spans, plan.num_blocks)
            rest = f"; other machines must bring {name_blocks(gaps)}" if gaps else ""
            voice.say(f"this machine holds {name_blocks(plan.spans)} of {plan.num_blocks}{rest}")

        url = _url(settings, _outer_host(settings, layout.site))
        card = _card(settings, home, template, local=local)
        reporter = Reporter(gateway, home, card, ports.public, crew.peer_dir, voice, url)
        reporter.spans = plan.spans
        stack.enter_context(run_depot(ports.sockets[FILES], home.shelf, gateway.secret))
        ports.release()
        if reserved:
            reserved.close()
        stack.enter_context(reporter.running())
        # With a static file the other machines have their command already.
        invitation = (
            welcome.invitation(url, settings.secret or "") if isinstance(settings, UpSettings) else ""
        )
        crew.run(
            plan,
            _Announcer(reporter, voice, invitation, welcome.ready(settings.model, url, keyed=keyed)).look,
        )


class _Announcer:
    def __init__(self, reporter: Reporter, voice: Voice, invitation: str, ready: str) -> None:
        self._reporter = reporter
        self._voice = voice
        self._invitation, self._ready = invitation, ready
        self._awaited: str | None = None

    def look(self, status: Status | None, started: bool) -> bool:
        if not (status and self._reporter.complete):
            return True
        if self._invitation:
            print(self._invitation, flush=True)
            self._invitation = ""
        awaited = welcome.awaited(status)
        # Without a worker, nothing shows whether our nodes have started.
        if not started and status.workers:
            return True
        if not awaited and self._ready:
            print(self._ready, flush=True)
            self._ready = ""
        elif awaited != self._awaited:
            self._voice.say(f"waiting for {awaited}" if awaited else "the model is whole again")
        self._awaited = awaited
        return True


def _own_gateway(settings: _Settings) -> Rendezvous:
    secret = settings.cluster_secret()
    assert secret
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return Rendezvous(_url(settings, host), secret, own=True)


def _url(settings: _Settings, host: str) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{join_address(host, settings.port)}"


def _outer_host(settings: _Settings, site: Site) -> str:
    """Where other machines reach the gateway."""
    if not is_wildcard(settings.host):
        return site.announce if site.announce and not is_loopback(settings.host) else settings.host
    if site.host:
        return site.host
    # Of the worker extra, which the download has shown to be there.
    import psutil

    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    hosts = (
        address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in running and address.family == family and "%" not in address.address
    )
    return next((host for host in hosts if not is_loopback(host)), "localhost")


def _card(settings: _Settings, home: Home, template: str | None, *, local: bool) -> Card:
    return Card(
        manifest=home.shelf.manifest(),
        local=local,
        dht_prefix=settings.dht_prefix,
        chat_template=template,
        defaults=Defaults.model_validate(dict(settings)),
    )


def _read_template(settings: _Settings) -> str | None:
    try:
        return settings.chat_template.read_text("utf-8-sig") if settings.chat_template else None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --chat-template {settings.chat_template}: {error}") from error
