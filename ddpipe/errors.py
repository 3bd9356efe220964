class UserError(Exception):
    """Something the user can mend. The message names the input, the cause and the remedy."""
