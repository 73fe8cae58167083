"""What front ends call: submit a `Request`, and read `Event`s."""
