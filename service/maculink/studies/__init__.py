"""A study's life cycle in the database: the queries and the locking around the clinical rules."""
