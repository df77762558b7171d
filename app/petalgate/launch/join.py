"""`petalgate join`: a machine that serves another machine's gateway."""

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from petalgate.launch.checks import check_greeting, check_ports, own_address
from petalgate.launch.crew import Crew, Status, make_logdir, name_blocks
from petalgate.launch.depot import run_depot
from petalgate.launch.home import SECRET_FILE, Home, open_home, read_secret
from petalgate.launch.ports import Ports, berths_of
from petalgate.launch.reporter import Reporter
from petalgate.launch.scratch import scratch_folder
from petalgate.launch.seats import Layout, Site, is_wildcard
from petalgate.launch.voice import Voice
from petalgate_proto.cluster import FILES, Card, extent
from petalgate_proto.launching import Enrolment, JoinSettings, Plan, StartSettings
from petalgate_proto.process import StartupError
from petalgate_proto.rendezvous import Rendezvous
from petalgate_proto.secret import Secret
from petalgate_proto.stored import write_private
from petalgate_proto.tls import check_files

_Settings = JoinSettings | StartSettings

_RETRY_SECONDS = 1


class _Admission(NamedTuple):
    card: Card
    layout: Layout
    ports: Ports


def join(settings: JoinSettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_home(settings.data_dir, f"join-{settings.url.partition('://')[2]}") as home:
        kept = home.folder / SECRET_FILE
        secret = read_secret(settings, kept)
        if not secret:
            raise StartupError("give --secret or --secret-file: `up --host` prints the whole command")
        gateway = Rendezvous(settings.url, Secret(secret), settings.tls_ca)

        def lay_out(card: Card) -> Layout:
            site = _site(settings, gateway)
            if not card.local:
                return Layout.uniform(site, settings.workers, settings.nodes, 1, settings.blocks)
            if settings.blocks:
                raise StartupError(
                    "the cluster runs with --nodes 0, so a machine holds all the blocks or none"
                )
            return Layout.uniform(site, settings.workers or 1, 0, 1, None)

        # Whoever pastes the command is there to mend a fault. After a power cut, waiting mends most.
        returning = kept.exists() and kept.read_bytes().strip() == secret.encode()
        Follower(
            settings, secret, gateway, home, lay_out, Voice("join", settings.log_format), patient=returning
        ).run()


def _site(settings: JoinSettings, gateway: Rendezvous) -> Site:
    if settings.announce:
        return Site.at(
            settings.listen or ("::" if ":" in settings.announce else "0.0.0.0"), settings.announce
        )
    if settings.listen and not is_wildcard(settings.listen):
        return Site.at(settings.listen, None)
    address = own_address(gateway)
    return Site.at(settings.listen or address, address if settings.listen else None)


class Follower:
    def __init__(
        self,
        settings: _Settings,
        secret: str,
        gateway: Rendezvous,
        home: Home,
        lay_out: Callable[[Card], Layout],
        voice: Voice,
        *,
        patient: bool,
    ) -> None:
        """A `patient` one waits for what it lacks, where another ends with the reason."""
        self._settings = settings
        self._secret = secret
        self._gateway = gateway
        self._home = home
        self._lay_out = lay_out
        self._voice = voice
        self._patient = patient

    def run(self) -> None:
        check_files(None, None, self._settings.tls_ca, "--tls")
        logdir = make_logdir(self._settings, self._home.folder.name)
        while True:
            admission = self._wait_for_admission()
            with admission.ports, scratch_folder() as scratch:
                if self._serve(admission, scratch, logdir):
                    return
            # The event loop took its handlers with it.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._patient = True

    def _wait_for_admission(self) -> _Admission:
        said = ""
        while True:
            try:
                return self._check()
            except StartupError as error:
                if not self._patient:
                    raise
                if said != (said := str(error)):
                    self._voice.say(f"waiting: {said}")
            time.sleep(_RETRY_SECONDS)

    def _check(self) -> _Admission:
        check_greeting(self._gateway)
        card = self._gateway.ask("GET", "/cluster/card", Card)
        named = self._settings.model if "model" in self._settings.model_fields_set else card.manifest.model
        if named != card.manifest.model and not self._local_copy():
            raise StartupError(f"the cluster serves {card.manifest.model}, not {named}; leave --model out")
        layout = self._lay_out(card)
        with contextlib.ExitStack() as failing:
            ports = failing.enter_context(Ports(self._settings.port_range, self._home.record.ports))
            ports.reserve(berths_of(layout, beside_gateway=False))
            # Before the check, so that the ports that it names are the ones that the next attempt needs open.
            if ports.numbers != self._home.record.ports:
                self._home.remember(ports=ports.numbers)
            check_ports(self._gateway, ports, self._home.record.id, self._voice)
            failing.pop_all()
        return _Admission(card, layout, ports)

    def _serve(self, admission: _Admission, scratch: Path, logdir: Path) -> bool:
        """False if it ended because the cluster changed."""
        (card, layout, ports), home, gateway = admission, self._home, self._gateway
        home.shelf.dedicate(card.manifest)
        crew = Crew(
            self._adopt(card, scratch),
            layout,
            gateway,
            self._voice,
            local=card.local,
            scratch=scratch,
            logdir=logdir,
            home=home,
            ports=ports.numbers,
        )
        enrolment = Enrolment(
            machine=home.record.id,
            shelf=home.shelf,
            gateway=gateway.url,
            tls_ca=gateway.ca_file,
            card_digest=card.digest(),
            patient=self._patient,
        )
        reporter = Reporter(gateway, home, card, ports.public, crew.peer_dir, self._voice)
        # So that they count as taken during the download.
        reporter.spans = (
            tuple(filter(None, [layout.blocks, *(seat.wish.blocks for seat in layout.nodes)])) or None
        )
        reporter.movable = bool(layout.nodes) and not reporter.spans
        with (
            run_depot(ports.sockets[FILES], home.shelf, gateway.secret),
            reporter.running(),
            contextlib.closing(crew),
        ):
            try:
                plan = crew.prepare(enrolment)
            except SystemExit:
                if self._must_restart(reporter, None):
                    return False
                raise
            if isinstance(self._settings, JoinSettings):
                write_private(home.folder / SECRET_FILE, self._secret + "\n")
            if self._must_restart(reporter, plan):
                return False
            reporter.spans = plan.spans
            ports.release()
            held = name_blocks([(0, plan.num_blocks)] if card.local else plan.spans)
            self._voice.say(f"this machine holds {held} of {plan.num_blocks}")
            unsaid = [f"\nJoined {gateway.url} with {held} of {card.manifest.model}.\n"]

            def look(_: Status | None, started: bool) -> bool:
                if started and unsaid:
                    print(unsaid.pop(), flush=True)
                return not self._must_restart(reporter, plan)

            return crew.run(plan, look)

    def _must_restart(self, reporter: Reporter, plan: Plan | None) -> bool:
        """Says why, if so."""
        if reporter.outdated:
            self._voice.say("the cluster has changed its model or its options; joining it anew")
            return True
        if plan and (span := reporter.assigned) and span != extent(plan.spans):
            self._voice.say(f"another machine has joined; taking {name_blocks([span])} for a longer context")
            self._home.remember(chosen=(span, plan.num_blocks))
            return True
        return False

    def _adopt(self, card: Card, scratch: Path) -> _Settings:
        """This machine's options, with the cluster's where it has none of its own."""
        settings = self._settings
        template = settings.chat_template
        if template is None and card.chat_template is not None:
            (template := scratch / "chat-template.jinja").write_text(card.chat_template, "utf-8")
        return settings.model_copy(
            update={key: value for key, value in card.defaults if key not in settings.model_fields_set}
            | {
                "model": card.manifest.model,
                "model_folder": settings.model_folder
                or (self._local_copy() if settings.model != card.manifest.model else None),
                "dht_prefix": card.dht_prefix,
                "chat_template": template,
                "secret": self._secret,
                "secret_file": None,
            }
        )

    def _local_copy(self) -> Path | None:
        folder = Path(self._settings.model).expanduser()
        return folder if self._settings.model and folder.exists() else None
