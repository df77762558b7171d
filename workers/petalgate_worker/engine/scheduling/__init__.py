"""Which sequences run, on which route, and with which tokens in the next step."""
