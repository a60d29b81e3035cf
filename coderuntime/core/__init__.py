"""Everything that must be trusted. It imports nothing of ours from outside this folder."""
