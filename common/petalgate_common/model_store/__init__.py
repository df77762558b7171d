"""Stores, verifies, downloads and serves a model's files, for the machines of a cluster.

The gateway's machine writes a *manifest*: the name, size and SHA-256 of each file. Every machine keeps the
files that it needs in a `ModelStore` (`store`). A GGUF model is cut into one *shard* per block, so that a
machine needs only its own blocks (`gguf_shards`); `gguf_variants` says which files make up such a model.

`ModelDownloader` (`downloader`) fills the store. For each file it tries, in order: this machine's disk, the
machines that hold the file, the hub, and last a machine that can get it from the hub on this one's behalf.
Nothing enters the store with another hash than the manifest's, and a file is read for its hash at most once
(`hashes`). Machines send each other files over signed HTTP: `transfer` has the protocol and its client, and
`server` the other end. The hub's client and torch stay outside, in `petalgate_worker.provision`.
"""
