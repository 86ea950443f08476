"""What each step trains on: the loader that resumes, its orders, and data efficiency."""
