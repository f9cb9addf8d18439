"""The errors we raise. Each is built from one string, so that it survives a DataLoader worker."""


class SciloadError(Exception):
    """Base of every error that ``torch_sciload`` raises."""


class DataError(SciloadError):
    """A file is missing, damaged, or lacks what was asked for. ``on_error="skip"`` skips these."""


class EmptyBatchError(DataError):
    """Every sample of a batch was bad, so skipping them left nothing."""


class UsageError(SciloadError, ValueError):
    """An argument is wrong, whatever the files hold."""


class BatchError(SciloadError, ValueError):
    """Samples disagree in a way that one batch cannot hold."""
