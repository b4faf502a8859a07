"""The gRPC service for game replay, its server and its client."""
