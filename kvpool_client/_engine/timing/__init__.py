"""Each request's timeline, for `kvpool explain` and OpenTelemetry."""
