"""--circuit-resume.

While claims run, `suite_inputs` and `named_inputs` gather what they rest on, `witness` sends that
along, and `finishing` says when a model is done. In a later run, `keeping` compares.
"""
