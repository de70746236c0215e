"""Reading a memory snapshot, replaying it, and explaining what it shows."""
