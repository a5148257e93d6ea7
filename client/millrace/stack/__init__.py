"""The local stack: a broker and a process for each stage."""
