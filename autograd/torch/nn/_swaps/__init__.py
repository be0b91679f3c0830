"""What puts our poolers and functions in the place of other libraries'."""
