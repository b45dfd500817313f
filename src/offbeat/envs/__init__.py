"""Environments: where they come from, their spaces, and one kind of step for every reset convention."""
