"""Reads uploaded audio. Only child processes import PyAV."""
