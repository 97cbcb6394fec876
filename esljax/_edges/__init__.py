"""Where models leave the library and come back."""
