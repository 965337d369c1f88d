"""The leader's decisions about the job: its nodes, generations, graceful stops and result."""
