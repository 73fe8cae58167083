"""What the server tells its operator about each request: a line in the log, metrics and spans."""
