"""The gate, which compares policies on live traffic and lets one take over only once it has proved better."""
