"""From a snapshot's file to one Recording for each device."""
