"""Other ways to patch, each as its users would write it.

They share the weights, and nothing else of the library.
"""
