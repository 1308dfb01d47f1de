"""What survives kills, full disks and heavy load."""
