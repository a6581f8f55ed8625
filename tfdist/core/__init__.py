"""The types that all other packages share: spaces, experience, snapshots, events and errors."""
