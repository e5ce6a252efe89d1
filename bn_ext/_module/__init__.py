"""What makes a module one of our layers: its options, and how fx traces it."""
