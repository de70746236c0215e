"""What `check` observes in a rank: checkpoints, gradients and collectives."""
