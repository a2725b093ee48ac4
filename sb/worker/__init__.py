"""The node side: starts ranks, enforces deadlines, journals results, and leaves nothing running."""
