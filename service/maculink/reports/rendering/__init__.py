"""Page layout, and drawing as pixels or as a PDF."""
