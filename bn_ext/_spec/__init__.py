"""What a call is: its options, the activations, and the checks of its arguments."""
