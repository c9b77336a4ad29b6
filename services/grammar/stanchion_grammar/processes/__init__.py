"""Child processes that run untrusted work under limits.

Importing xgrammar takes seconds and hundreds of megabytes. A fork server pays that once, and
forks a process for each job in milliseconds, so a job can be killed without delaying the next.
"""
