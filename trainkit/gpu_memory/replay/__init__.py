"""`replay`: reads a GPU memory snapshot, replays it, and explains what it shows."""
