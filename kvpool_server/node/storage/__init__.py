"""A node's memory and disk segments, and the ledgers that list their blocks."""
