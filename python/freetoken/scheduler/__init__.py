"""The process that owns the model: batching, KV pages and the step loop."""
