"""Starts, restarts and stops child processes, and merges their logs."""
