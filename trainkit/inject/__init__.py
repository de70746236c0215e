"""What the user handed over, and what makes it run here without harm."""
