"""What the HTTP front ends share, and the routes about the server itself: probes, metrics and the status page."""
