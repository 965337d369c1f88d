"""What runs in the job's own interpreter.

That interpreter may be as old as Python 3.9 and may lack elasticd, so this package uses the
standard library alone and imports its siblings by relative name.
"""
