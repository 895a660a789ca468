"""`kungfu-bench`. Its interface is the command line and the JSON that it writes."""
