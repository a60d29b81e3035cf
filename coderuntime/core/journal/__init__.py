"""A session's log: where it is stored, how it is written, and how it is read."""
