"""What requests ask for their blocks, in the forms that every kind of engine has."""
