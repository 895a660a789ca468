"""`kungfu-run` and its kin: a file for each command, and a folder for each part that they share."""
