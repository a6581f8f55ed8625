"""The algorithm that docs/algorithms.md shows, as a module that a config can name."""

from in_process import code_in

exec(code_in("docs/algorithms.md", "class Reinforce"))
