"""A launcher's models: it carries out the gateway's orders, with processes, ports and files of their own for each."""
