"""The NATS JetStream source and sink, on nats-py."""
