"""What the processes run on: launch, supervision, transport, logs and the host's resources."""
