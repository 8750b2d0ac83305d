"""Test doubles, references and helpers."""
