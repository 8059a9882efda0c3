"""Everything that runs on the device: start-up, the memory plan, and executing the scheduler's plans.

`core.py` has the step, and `executor.py` runs one on tensors.
"""
