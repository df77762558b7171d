"""What the gateway and the workers agree on: messages, settings and how a process starts."""
