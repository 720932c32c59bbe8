"""What each kind of fit saves. docs/format.md lists the same items."""
