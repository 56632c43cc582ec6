"""The MQTT source and sink, on paho."""
