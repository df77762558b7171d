"""gRPC options that both ends must agree on."""

MAX_MESSAGE_BYTES = 128 * 2**20
# What a draining worker says. Gateways that predate `Report.draining` compare this text, so it must stay.
SHUTTING_DOWN = "the worker is shutting down"

_BOTH: list[tuple[str, int]] = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]

CHANNEL_OPTIONS = [
    *_BOTH,
    # The default backoff would leave a restarted worker unused for many seconds.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]

SERVER_OPTIONS = [
    *_BOTH,
    # By default gRPC cancels part of a burst of over a thousand calls.
    ("grpc.server.max_pending_requests", 16384),
    ("grpc.server.max_pending_requests_hard_limit", 16384),
    # Else two workers would silently share a port.
    ("grpc.so_reuseport", 0),
    # A caller may ping through a long silent call as often as it likes.
    ("grpc.http2.max_ping_strikes", 0),
    # Ends the calls of a gateway that vanished without closing its connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
