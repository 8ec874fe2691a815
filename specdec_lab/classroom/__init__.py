"""Handing the lessons out, and marking them: `specdec-lab init` and `specdec-lab check`."""
