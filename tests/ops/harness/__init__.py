"""Cases that every back end must pass, and a host stand-in for a GPU."""
