"""The pure scheduler. `core` states its rules."""
