"""Teaches Inductor our operators. All of it rests on private names: see `extension.py`."""
