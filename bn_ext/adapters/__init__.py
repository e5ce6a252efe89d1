"""What lets our layers stand in other people's classes, containers and tools."""
