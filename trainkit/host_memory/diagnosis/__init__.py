"""Pure functions from what was recorded to what caused it."""
