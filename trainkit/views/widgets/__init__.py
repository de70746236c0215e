"""Live views and panels for Jupyter."""
