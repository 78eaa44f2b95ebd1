"""The run file: its keys, and the messages for its faults."""
