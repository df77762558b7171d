"""What the machines of a cluster say to the gateway, and how."""
