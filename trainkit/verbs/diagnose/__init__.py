"""`diagnose`: `check`, `fit` and `watch` on one job, in one report."""
