"""The code that runs in the job's interpreter: workers, the fork server and their reapers.

That interpreter may be as old as Python 3.9 and may not have elasticd installed. This package
therefore uses only the standard library, and imports its own modules by relative name.
"""
