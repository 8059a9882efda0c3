"""The kernel interface (`interface.py`) and its back ends: C++ (`cpu.py`), Triton (`cuda/`), torch (`reference.py`)."""
