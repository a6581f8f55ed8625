"""The settings of a run: their schema, and how files, overrides and keywords become one `Config`."""
