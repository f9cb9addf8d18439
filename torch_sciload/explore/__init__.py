"""Pictures, summaries, the command line and the demo."""
