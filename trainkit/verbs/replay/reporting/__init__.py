"""`replay`'s report, its tables and its pictures."""
