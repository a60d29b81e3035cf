"""What an action is to the gate, and how a call's arguments are checked and coerced."""
