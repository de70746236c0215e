"""From traces to figures and findings. Nothing here starts a process."""
