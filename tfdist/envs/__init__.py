"""Making envs, describing their spaces, and stepping them."""
