"""The learning algorithms, one to a file, and the maths that they share."""
