"""A regular package, as verl installs one of this name that would hide a namespace."""
