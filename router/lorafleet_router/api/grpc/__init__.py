"""The gRPC API of inference.proto."""
