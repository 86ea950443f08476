"""How the ranks of a job are arranged, and how they tell each other things."""
