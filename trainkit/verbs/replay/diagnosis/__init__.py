"""From a recording to replays and findings."""
