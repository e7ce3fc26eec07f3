"""Gives the nodes of a job one verdict, through the job's own c10d store."""
