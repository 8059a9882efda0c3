"""The readers of weight files. Each lists a checkpoint's tensors, under the names that transformers gives them."""
