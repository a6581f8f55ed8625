"""Finds a task's role under Kubernetes or Slurm, and writes Kubernetes manifests."""
