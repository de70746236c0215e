"""Puts a diagnosis into words, figures and curves."""
