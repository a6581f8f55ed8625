"""Runs policies in envs, records the steps, and packs them into batches."""
