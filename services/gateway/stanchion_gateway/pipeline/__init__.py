"""Runs tasks, in one direction: prompt, constraint, dispatch, text, events. No protocol here."""
