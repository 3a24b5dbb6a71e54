"""The only code that touches the compiled operators."""
