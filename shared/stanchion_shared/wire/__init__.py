"""What passes between processes: messages, cards, subjects and the names of prefixes."""
