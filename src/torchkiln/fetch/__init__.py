"""Everything that uses the network: mirrors, indexes, solving and downloads."""
