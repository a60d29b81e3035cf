"""Choosing a store, and the one that keeps logs in PostgreSQL. Only its own modules import psycopg."""

from coderuntime.stores.url import DatabaseUrl, is_url

__all__ = ["DatabaseUrl", "is_url"]
