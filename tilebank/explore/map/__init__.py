"""The map: tiles or slides in two dimensions, coloured by a label."""
