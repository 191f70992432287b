"""Every private or renamed torch name that distopt uses, so that a new torch breaks only this package."""
