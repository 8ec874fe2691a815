"""The trained drafters: a file for each network, one runner, and the formats of their files."""
