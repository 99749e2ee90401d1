"""Settings: their schema, field types and error messages."""
