"""Local validation: agreement with clinicians, drift, whole-eye evaluation and training data."""
