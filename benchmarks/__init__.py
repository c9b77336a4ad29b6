"""Measurements. They print figures and assert no speed."""
