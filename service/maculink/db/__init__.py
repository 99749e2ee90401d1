"""Database engine, column types, table models and migrations."""
