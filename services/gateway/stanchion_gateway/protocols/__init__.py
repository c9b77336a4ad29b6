"""Each API that is served: from its bodies to tasks, and from their events to its replies."""
