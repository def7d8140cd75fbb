"""Job queues, edge logs and the registry, on NATS JetStream. docs/architecture.md gives the protocol."""
