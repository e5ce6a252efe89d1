"""What `save_memory` keeps in place of a tensor, and how it decides."""
