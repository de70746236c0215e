"""`fit`'s report, its words and its pictures."""
