"""What ships with Headrace: capture, the stages that compute, and output files."""
