"""Read-only queries for the worklist, the study page and the CSV export."""
