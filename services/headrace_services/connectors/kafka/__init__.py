"""The Kafka source and sink, on librdkafka."""
