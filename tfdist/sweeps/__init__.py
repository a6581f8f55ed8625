"""Many runs on one cluster: a search over settings, and then the winner on fresh seeds."""
