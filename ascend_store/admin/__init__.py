"""The process that faces operators: the gRPC API, access, the fleet and metrics."""
