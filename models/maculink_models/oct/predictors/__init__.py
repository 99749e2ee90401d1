"""One predictor for each `method` that a bundle's manifest can name."""
