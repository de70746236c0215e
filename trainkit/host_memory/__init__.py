"""`watch`: tells a leak from a plateau and names what holds the memory."""
