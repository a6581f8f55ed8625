"""Makes envs, finds their spaces, and steps them."""
