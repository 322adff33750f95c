"""Contracts that hold on UniRL alone."""

from adapterkit.records import Host

UNIRL: tuple[Host, ...] = ("unirl",)
