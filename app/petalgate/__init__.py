"""The gateway, which speaks the OpenAI API, and the `petalgate` command."""
