"""What all experiments share: their arguments, the values put in, the loop and its warnings."""
