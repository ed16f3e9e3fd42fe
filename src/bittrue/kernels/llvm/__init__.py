"""From Python that reads like arithmetic to machine code, and the threads that run it."""
