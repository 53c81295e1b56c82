"""The one exception that stands for a user's mistake."""


class UserError(ValueError):
    """Bad input or settings. The message names the file or setting, and the remedy."""
