"""Decides which policy may serve live traffic. These are plain state machines, with no lock, clock or file."""
