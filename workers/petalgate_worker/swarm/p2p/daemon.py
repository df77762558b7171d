"""hivemind's libp2p daemon, closed to all that the user did not name, with DHT calls that prove membership."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from hivemind.p2p import P2P, P2PContext, P2PDaemonError, P2PHandlerError, PeerID

from petalgate_proto.process import StartupError
from petalgate_proto.settings import SwarmSettings
from petalgate_worker.swarm.identity import Identity
from petalgate_worker.swarm.membership import Membership, Mismatch
from petalgate_worker.swarm.ports import announced_multiaddr, multiaddr, reserve_port

_DHT_CALLS = "DHTProtocol."
_REFUSAL = "cluster secret {}"


class Daemon(P2P):  # type: ignore[misc]
    """Proofs go in the fields that hivemind keeps for an authorizer.

    Its authorizer hook is not told who is at the other end, so a stranger could pass a proof on as its own.
    """

    membership: Membership
    port: int
    # Where this machine reaches it, whatever it announces.
    local_address: str

    async def add_protobuf_handler(
        self, name: str, handler: Callable[[Any, P2PContext], Awaitable[Any]], *args: Any, **options: Any
    ) -> None:
        async def guarded(request: Any, context: P2PContext) -> Any:
            self._require_member(context.remote_id, request)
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
            # The DHT takes any error for silence.
            for mismatch in Mismatch:
                if _REFUSAL.format(mismatch.name) in str(error):
                    self.membership.report(peer, mismatch.explain("that peer", "this process"))
            raise
        self._require_member(peer, response)
        return response

    def _require_member(self, peer: PeerID, message: Any) -> None:
        if mismatch := self.membership.check("dht", peer, message.auth.signature):
            self.membership.report(peer, mismatch.explain("this process", "that peer"))
            raise PermissionError(_REFUSAL.format(mismatch.name))


class _PendingCalls(dict[Any, asyncio.Future[Any]]):
    """hivemind's reader dies, and all later calls hang, if an answer comes just as its call times out."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


@contextlib.asynccontextmanager
async def open_daemon(settings: SwarmSettings, identity: Identity | None) -> AsyncIterator[Daemon]:
    secret = settings.cluster_secret()
    async with reserve_port(settings, identity.port if identity else None) as (ip, port):
        try:
            # No bootstrap peers, relays or port mapping: hivemind's defaults would reach out to strangers.
            daemon: Daemon = await Daemon.create(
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
