"""Unfinished work in memory, and the scheduler, which applies what the rules decide."""
