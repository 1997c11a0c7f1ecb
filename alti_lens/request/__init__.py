"""The work that all public functions share: parsing arguments, batching and checking memory."""
