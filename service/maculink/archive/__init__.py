"""The query/retrieve client: backfill, and re-retrieval of images that retention removed."""
