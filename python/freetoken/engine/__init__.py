"""Everything that runs on the device: start-up, the memory plan, and executing the scheduler's steps."""
