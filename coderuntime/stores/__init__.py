"""Choosing a store, and the one that keeps logs in PostgreSQL. Only its own modules import psycopg."""
