"""The node role: the process that owns the engines and processes their input and output text."""
