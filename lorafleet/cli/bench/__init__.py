"""The work of `lorafleet bench`: a load generator for any OpenAI-compatible server."""
