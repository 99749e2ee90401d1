"""The torch networks. Grading on a CPU runs their exported graphs and imports none of this."""
