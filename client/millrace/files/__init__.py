"""Users' files: the job file, data rows, and the tasks made from them."""
