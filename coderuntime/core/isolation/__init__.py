"""The host side of the sandbox: the fork server, its confinement, and handles on workers."""
