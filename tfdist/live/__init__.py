"""The agent that decides inside a service, and learns from rewards that come later."""
