"""Embedding tables that are sharded or lazily noised. A run without them never comes here."""

from hushgrad._embeddings.tables.update import TableUpdate
