"""The gateway process: sockets, middleware and HTTP plumbing. `app.py` lists the path of a request."""
