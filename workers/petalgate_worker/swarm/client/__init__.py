"""A worker's side of the swarm: connections to nodes, and routes through them."""
