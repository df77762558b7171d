"""hivemind's libp2p daemon, p2pd. It contacts only the hosts that the user named, and checks DHT callers."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from hivemind.p2p import P2P, P2PContext, P2PDaemonError, P2PHandlerError, PeerID

from petalgate_common.config.settings import SwarmSettings
from petalgate_common.errors import StartupError
from petalgate_common.security.runtime_dir import runtime_subfolder
from petalgate_worker.swarm.p2p.addresses import announced_multiaddr, multiaddr, reserve_port
from petalgate_worker.swarm.p2p.daemon_sockets import pin_sockets
from petalgate_worker.swarm.p2p.identity import NodeIdentity
from petalgate_worker.swarm.p2p.membership import Membership, SecretMismatch

_DHT_CALLS = "DHTProtocol."
# hivemind carries a handler's error only as text, so these codes travel inside it. Every release reads them.
_REFUSAL_CODES = {mismatch: f"cluster secret {mismatch.name}" for mismatch in SecretMismatch}


class P2PDaemon(P2P):  # type: ignore[misc]
    """Owns the p2pd process, and adds a proof of the cluster secret to each DHT call and reply, on the event loop.

    hivemind's own authorizer is not told who is at the other end, so a stranger could pass on another's proof.
    """

    membership: Membership
    port: int
    # Where this machine reaches it, whatever it announces.
    local_address: str

    async def add_protobuf_handler(
        self, name: str, handler: Callable[[Any, P2PContext], Awaitable[Any]], *args: Any, **options: Any
    ) -> None:
        async def guarded(request: Any, context: P2PContext) -> Any:
            self._require_proof(context.remote_id, request)
            response = await handler(request, context)
            response.auth.signature = self.membership.prove("dht", context.remote_id)
            return response

        await super().add_protobuf_handler(
            name, guarded if name.startswith(_DHT_CALLS) else handler, *args, **options
        )

    async def call_protobuf_handler(self, peer: PeerID, name: str, request: Any, response_type: Any) -> Any:
        if not name.startswith(_DHT_CALLS):
            return await super().call_protobuf_handler(peer, name, request, response_type)
        request.auth.signature = self.membership.prove("dht", peer)
        try:
            response = await super().call_protobuf_handler(peer, name, request, response_type)
        except P2PHandlerError as error:
            # The DHT treats any error as no answer, so the cause is logged here.
            for mismatch, code in _REFUSAL_CODES.items():
                if code in str(error):
                    self.membership.report(peer, mismatch.explain("that peer", "this process"))
            raise
        self._require_proof(peer, response)
        return response

    def _require_proof(self, peer: PeerID, message: Any) -> None:
        if mismatch := self.membership.check("dht", peer, message.auth.signature):
            self.membership.report(peer, mismatch.explain("this process", "that peer"))
            raise PermissionError(_REFUSAL_CODES[mismatch])


class _PendingCalls(dict[Any, asyncio.Future[Any]]):
    """hivemind's reader dies, and all later calls hang, if an answer comes just as its call times out."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


@contextlib.asynccontextmanager
async def open_daemon(settings: SwarmSettings, identity: NodeIdentity | None) -> AsyncIterator[P2PDaemon]:
    with runtime_subfolder() as folder:
        # hivemind takes the folder from the class alone. Its own choice is /tmp, whatever TMPDIR says.
        kind = type(P2PDaemon.__name__, (P2PDaemon,), {"_UNIX_SOCKET_PREFIX": f"/unix{folder}/"})
        async with _run_daemon(kind, settings, identity) as daemon, pin_sockets(daemon) as pinned:
            if pinned:
                # So that a process that is killed leaves nothing behind.
                shutil.rmtree(folder, ignore_errors=True)
            yield daemon


@contextlib.asynccontextmanager
async def _run_daemon(
    kind: type[P2PDaemon], settings: SwarmSettings, identity: NodeIdentity | None
) -> AsyncIterator[P2PDaemon]:
    secret = settings.cluster_secret()
    async with reserve_port(settings, identity.port if identity else None) as (ip, port):
        try:
            # No bootstrap peers, relays or port mapping: hivemind's defaults would reach out to strangers.
            daemon: P2PDaemon = await kind.create(
                host_maddrs=[multiaddr(ip, port)],
                announce_maddrs=[announced_multiaddr(settings.announce, port)] if settings.announce else None,
                identity_path=str(identity.key_path) if identity else None,
                dht_mode="server" if identity else "client",
                check_if_identity_free=False,
                nat_port_map=False,
                auto_nat=False,
                use_relay=False,
                startup_timeout=60,
            )
        except P2PDaemonError as error:
            raise StartupError(f"cannot start libp2p on {settings.listen}: {error}") from error
    try:
        daemon.membership, daemon.port = Membership(secret, daemon.peer_id), port
        local_ip = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ip, ip)
        daemon.local_address = f"{multiaddr(local_ip, port)}/p2p/{daemon.peer_id}"
        daemon._client.control._pending_calls = _PendingCalls()
        yield daemon
    finally:
        await daemon.shutdown()
