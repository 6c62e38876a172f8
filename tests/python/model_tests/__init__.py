"""Tests of reading models' configs, and of the commands that do."""
