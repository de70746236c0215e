"""A real kernel and a real JupyterLab, for the tests and the benchmarks."""
