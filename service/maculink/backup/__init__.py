"""Copying a whole site: into a backup, out of one, or to another database."""
