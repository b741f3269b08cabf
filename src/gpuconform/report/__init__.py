"""Shows runs and baselines: in the terminal, as an HTML page, and as files for other programs.

terminal/, html/ and export/ do not import each other. What they share is in the modules beside this one.
"""
