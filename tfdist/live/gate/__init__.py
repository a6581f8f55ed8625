"""The gate: it A/B tests policies on live traffic, and lets a new policy take over only once it has proved better."""
