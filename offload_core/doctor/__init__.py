"""Checks that Spillway works on this machine, and words that for a bug report."""
