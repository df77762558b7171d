"""The node process: its server, its step queue and its announcements."""

# Makes `import petals` work in the modules of this package.
import petalgate_worker.swarm  # noqa: F401
