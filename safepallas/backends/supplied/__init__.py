"""Ops that a target's Pallas lacks, written in terms of simpler ones. Nothing here knows which target it is for."""
