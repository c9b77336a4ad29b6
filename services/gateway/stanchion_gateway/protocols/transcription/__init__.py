"""Transcriptions and translations: a form with a file, and text, subtitles or segments."""
