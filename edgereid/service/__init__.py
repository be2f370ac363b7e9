"""The `watch` service, which recognizes people on live cameras and publishes the events."""
