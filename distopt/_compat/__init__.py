"""Every private or renamed torch name that distopt uses, so that a new torch breaks only this package."""

from distopt._compat.names import AT_IMPORT, require_names

require_names(AT_IMPORT)
