"""The channel: staging, records, indexes and metapackages."""
