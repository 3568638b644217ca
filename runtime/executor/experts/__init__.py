"""The cache of single experts on a card, and the steps that it shares with the CPU or streams experts for."""
