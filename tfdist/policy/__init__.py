"""Policy networks, the TensorFlow graphs that are traced from them to choose actions, and the runtimes for those."""
