"""The agent that decides inside a service, records its decisions, and sends them to a trainer."""
