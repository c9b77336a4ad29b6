"""Child processes that run untrusted work under limits.

Loading xgrammar and a vocabulary takes up to seconds. A fork server pays that once, and
forks a process for each job in milliseconds, so a job can be killed without delaying the next.
"""
