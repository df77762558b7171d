"""This process as a libp2p peer: its daemon, DHT, identity and framing."""
