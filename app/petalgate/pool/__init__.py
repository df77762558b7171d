"""The workers behind the gateway: who gets a request, and what happens when one is lost."""
