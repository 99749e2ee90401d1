"""Clinical rules and the frozen values that they act on. No I/O."""
