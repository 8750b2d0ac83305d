"""Reading sparse autoencoders from the files that others write."""
