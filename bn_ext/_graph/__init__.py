"""A norm as a node of Dynamo's graph, and the passes that work on such nodes."""
